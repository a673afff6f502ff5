#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "common/file.h"
#include "grpcpp/channel.h"
#include "lockstep/v1/file_service.grpc.pb.h"

namespace lockstep {

// Moves files to and from the coordinator in chunks. Thread-safe.
class FileClient {
 public:
  explicit FileClient(const std::shared_ptr<grpc::Channel>& channel) : stub_(channel) {}

  // Sends the file unless the coordinator has it. `go_on` is asked before each chunk; its error
  // ends the transfer.
  absl::Status Upload(const Path& path, const std::string& digest,
                      absl::FunctionRef<absl::Status()> go_on);

  // Passes the file's bytes to `sink`, unchecked. An error from `sink` ends the transfer. The
  // request's offset moves along, so repeating a call that broke off goes on from there.
  absl::Status Download(grpc::ClientContext& context, v1::DownloadFileRequest& request,
                        ByteSink sink);

 private:
  v1::FileService::Stub stub_;
};

}  // namespace lockstep
