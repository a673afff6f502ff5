#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/io/readable.h"
#include "common/net/rpc.h"
#include "grpcpp/channel.h"
#include "lockstep/v1/file_service.grpc.pb.h"

namespace lockstep {

// Passes a stream's messages to `take`, whose error ends the call.
template <typename Message, typename Take>
absl::Status ReadAll(grpc::ClientContext& context, grpc::ClientReader<Message>& reader, Take take) {
  absl::Status taken;
  for (Message message; taken.ok() && reader.Read(&message);) taken = take(message);
  if (!taken.ok()) context.TryCancel();
  taken.Update(FromRpc(reader.Finish()));
  return taken;
}

// Moves files to and from a cluster's storage. With object storage the bytes go directly, in
// several parts at once, and a part that fails is repeated. Thread-safe.
class FileClient {
 public:
  // Ranges of about this size make good use of an object store's connections.
  static constexpr int64_t kPartBytes = 8 << 20;

  using Rpc = absl::FunctionRef<absl::Status(grpc::ClientContext&)>;

  // These functions are called from several threads.
  struct Options {
    // Makes a call, and repeats it while the coordinator is out of reach.
    std::function<absl::Status(Rpc)> persist;
    // Once this returns false, transfers end with Cancelled.
    std::function<bool()> is_wanted;
    // For how long one request to the object store is repeated, before Unavailable is returned.
    absl::Duration patience;
    // Is told once of each request that has been failing for some seconds.
    std::function<void(const absl::Status&)> on_outage = [](const absl::Status&) {};
  };

  struct Range {
    int64_t offset;
    int64_t size;
  };

  FileClient(const std::shared_ptr<grpc::Channel>& channel, Options options)
      : stub_(channel), options_(std::move(options)) {}

  // Stores an input, unless a sound copy is there already.
  absl::Status UploadInput(const Readable& file, const std::string& digest);

  // Stores a file in object storage. Returns false, having sent nothing, if the cluster has none.
  absl::StatusOr<bool> UploadObject(const Readable& file, const v1::StartUploadRequest& request);

  absl::StatusOr<v1::FileLocation> Locate(const v1::LocateFileRequest& source);

  // Passes all of a file's bytes to `sink` in order, without checking them.
  absl::Status Download(const v1::LocateFileRequest& source, ByteSink sink);

  // Passes the bytes of each range to `take` in order, without checking them.
  absl::Status Read(const v1::LocateFileRequest& source, std::span<const Range> ranges,
                    absl::FunctionRef<absl::Status(Range, std::string_view)> take);

 private:
  template <typename Request, typename Response>
  absl::StatusOr<Response> Ask(grpc::Status (v1::FileService::Stub::*method)(grpc::ClientContext*,
                                                                             const Request&,
                                                                             Response*),
                               const Request& request, absl::Duration timeout = absl::Minutes(5));

  // Repeats `request` while the object store is out of reach.
  absl::Status Insist(absl::FunctionRef<absl::Status()> request) const;

  absl::Status SendToCoordinator(const Readable& file, const std::string& digest);
  absl::StatusOr<std::string> SendPart(const Readable& file, const v1::Upload& upload, int number);
  absl::Status ReceiveFromCoordinator(v1::DownloadFileRequest request, ByteSink sink);

  v1::FileService::Stub stub_;
  const Options options_;
};

}  // namespace lockstep
