#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "client/export/sources.h"
#include "common/io/file.h"

namespace lockstep {

// Elements that an export needs, and what it does with them.
struct WantedSpan {
  SourceSpan source;
  // Takes consecutive elements in their tensor's dtype. `first` counts within the tensor. Every
  // element of the span comes once, in no particular order.
  std::function<absl::Status(int64_t first, std::string_view bytes)> take;
};

// The spans of each tensor, by its name in the manifest.
using WantedSpans = std::multimap<std::string, WantedSpan>;

// Reads a checkpoint's tensors from its shards, and its frozen ones from the job's inputs. It keeps
// one downloaded file at a time, and checks that file's digest before it passes on any element.
class CheckpointReader {
 public:
  // The downloads go to `folder`, whose disk must have room for the export anyway. The checkpoint
  // must have passed CheckManifest, and the first three arguments must outlive the reader.
  CheckpointReader(Connection& connection, const v1::Job& job, const v1::Checkpoint& checkpoint,
                   Path folder)
      : connection_(connection), job_(job), checkpoint_(checkpoint), folder_(std::move(folder)) {}

  const v1::Checkpoint& checkpoint() const { return checkpoint_; }

  // Downloads a shard into a file with no name.
  absl::StatusOr<File> Fetch(const v1::Checkpoint::Shard& shard);

  //   DataLoss: a shard is damaged or gone.
  //   FailedPrecondition: an input is damaged or gone.
  absl::Status Read(const WantedSpans& wanted);

 private:
  absl::StatusOr<File> Download(const v1::LocateFileRequest& source);
  absl::StatusOr<File> FetchInput(const std::string& path, const std::string& member);
  absl::Status ReadFrozen(const WantedSpans& wanted);

  Connection& connection_;
  const v1::Job& job_;
  const v1::Checkpoint& checkpoint_;
  Path folder_;
};

}  // namespace lockstep
