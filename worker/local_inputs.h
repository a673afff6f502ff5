#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/spec/fields.h"
#include "common/spec/root_files.h"
#include "worker/storage_link.h"

namespace lockstep {

// Makes a job's inputs available on this host. Uploaded files come from the cache or the cluster's
// storage, and the others from the data roots. The files stay for as long as this object lives.
// Closing the link cancels any call.
class LocalInputs {
 public:
  using Uploads = google::protobuf::RepeatedPtrField<v1::InputFile>;

  // `context` and `link` must outlive this object. `team` says whose copies of uploads to fetch.
  LocalInputs(const WorkerContext& context, StorageLink& link, std::string team)
      : context_(context), link_(link), team_(std::move(team)) {}
  LocalInputs(const LocalInputs&) = delete;
  ~LocalInputs();

  // Finds the inputs of `runs`, and fetches none. Returns InvalidArgument if a path in a data root
  // is wrong.
  absl::Status Find(std::span<const v1::JobSpec> runs, const Uploads& uploads);

  // Returns the record of each input that lies in a data root. It reads only those that have
  // another stamp than in `recorded`, and that this worker has not read since they changed.
  absl::StatusOr<RootFiles> SurveyRoots(const RootFiles& recorded);

  // Fetches the uploads, except those for whose path `is_needed` returns false.
  absl::Status Fetch(absl::FunctionRef<bool(const std::string& path)> is_needed);

  // Returns text that stands for the content of an input. SurveyRoots must have been called.
  std::string IdentityOf(const std::string& path, const std::string& member) const;

  // The members of a folder that have been found.
  std::vector<std::string> MembersOf(const std::string& path) const;

  // Adds a file that was made from the inputs.
  void Add(const std::string& path, const std::string& member, Cache::Entry entry);

  // Where the inputs that are on this host lie.
  std::vector<v1::LocalFile> files() const;

  // Drops the copy of which a rank has reported DAMAGED_COPY, and returns the failure to pass on.
  v1::Failure Distrust(const v1::Failure& damage) const;

  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  using Key = std::pair<std::string, std::string>;  // The path and the member.

  struct Input {
    // An upload's digest, or that of a file in a data root once it is surveyed.
    std::string digest = {};
    // An upload's name in the cache.
    std::string cache_name = {};
    int64_t bytes = 0;
    // For a file in a data root: its place and its stamps. Packed images have only `change_stamp`.
    Path location = {};
    std::string modification_stamp = {};
    std::string change_stamp = {};
    std::optional<Cache::Entry> entry = {};

    std::string Location() const { return entry ? entry->file.Alias() : location; }
  };

  absl::Status FindInRoot(const v1::JobSpec& run, const InputPath& input);
  absl::Status FindImages(const std::string& path, const Path& folder, const Path& root);
  absl::StatusOr<Cache::Entry> Download(const Input& input);
  v1::LocateFileRequest SourceOf(const std::string& digest) const;

  const WorkerContext& context_;
  StorageLink& link_;
  const std::string team_;
  std::map<Key, Input> inputs_;
  // The digest of the list of each model folder's files, by the folder's path in a data root.
  std::map<std::string, std::string> listings_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep
