#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "common/io/file.h"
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

// Moves files to and from the coordinator in chunks. Thread-safe.
class FileClient {
 public:
  explicit FileClient(const std::shared_ptr<grpc::Channel>& channel) : stub_(channel) {}

  // Sends the file unless the coordinator already has it. `go_on` is called before each chunk, and
  // an error from it ends the transfer.
  absl::Status Upload(const Path& path, const std::string& digest,
                      absl::FunctionRef<absl::Status()> go_on);

  // Passes the file's bytes to `sink`, without checking their digest. An error from `sink` ends the
  // transfer. The request's offset advances with the bytes, so repeating an interrupted call
  // continues it.
  absl::Status Download(grpc::ClientContext& context, v1::DownloadFileRequest& request,
                        ByteSink sink);

 private:
  v1::FileService::Stub stub_;
};

}  // namespace lockstep
