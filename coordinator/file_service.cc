#include "coordinator/file_service.h"

#include "common/rpc.h"
#include "common/status.h"
#include "lockstep/v1/file_service.grpc.pb.h"

namespace lockstep {
namespace {

class FileService final : public v1::FileService::Service {
 public:
  explicit FileService(const DigestStore& files) : files_(files) {}

  grpc::Status GetFile(grpc::ServerContext*, const v1::GetFileRequest* request,
                       v1::File* file) override {
    return Reply(Describe(request->digest()), file);
  }

  grpc::Status UploadFile(grpc::ServerContext*, grpc::ServerReader<v1::UploadFileRequest>* reader,
                          v1::File* file) override {
    v1::UploadFileRequest request;
    reader->Read(&request);
    const std::string digest = request.digest();
    const absl::Status stored = files_.Put(digest, [&](ByteSink sink) {
      do {
        RETURN_IF_ERROR(sink(request.chunk()));
      } while (reader->Read(&request));
      return absl::OkStatus();
    });
    return stored.ok() ? Reply(Describe(digest), file) : ToRpc(stored);
  }

  grpc::Status DownloadFile(grpc::ServerContext*, const v1::DownloadFileRequest* request,
                            grpc::ServerWriter<v1::DownloadFileResponse>* writer) override {
    const absl::StatusOr<File> file = Open(request->digest());
    if (!file.ok()) return ToRpc(file.status());
    v1::DownloadFileResponse response;
    return ToRpc(file->StreamAll([&](std::string_view bytes) {
      response.set_chunk(bytes);
      return writer->Write(response) ? absl::OkStatus() : absl::CancelledError();
    }));
  }

 private:
  absl::StatusOr<File> Open(const std::string& digest) const {
    ASSIGN_OR_RETURN(const Path path, files_.Find(digest));
    return File::OpenToRead(path);
  }

  absl::StatusOr<v1::File> Describe(const std::string& digest) const {
    ASSIGN_OR_RETURN(const File file, Open(digest));
    ASSIGN_OR_RETURN(const int64_t size, file.Size());
    v1::File description;
    description.set_digest(digest);
    description.set_size_bytes(size);
    return description;
  }

  const DigestStore& files_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeFileService(const DigestStore& files) {
  return std::make_unique<FileService>(files);
}

}  // namespace lockstep
