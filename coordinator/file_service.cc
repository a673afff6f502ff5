#include "coordinator/file_service.h"

#include "common/rpc.h"
#include "common/status.h"
#include "lockstep/v1/file_service.grpc.pb.h"

namespace lockstep {
namespace {

class FileService final : public v1::FileService::Service {
 public:
  FileService(const Storage& storage, JobStore& store) : storage_(storage), store_(store) {}

  grpc::Status GetFile(grpc::ServerContext*, const v1::GetFileRequest* request,
                       v1::File* file) override {
    return Reply(Describe(request->digest()), file);
  }

  grpc::Status UploadFile(grpc::ServerContext*, grpc::ServerReader<v1::UploadFileRequest>* reader,
                          v1::File* file) override {
    v1::UploadFileRequest request;
    reader->Read(&request);
    const std::string digest = request.digest();
    const absl::Status stored = storage_.inputs().Put(digest, [&](ByteSink sink) {
      do {
        RETURN_IF_ERROR(Within(
            "on the coordinator",
            Storage::CheckRoom(storage_.inputs().folder() / digest, request.chunk().size())));
        RETURN_IF_ERROR(sink(request.chunk()));
      } while (reader->Read(&request));
      return absl::OkStatus();
    });
    return stored.ok() ? Reply(Describe(digest), file) : ToRpc(stored);
  }

  grpc::Status DownloadFile(grpc::ServerContext*, const v1::DownloadFileRequest* request,
                            grpc::ServerWriter<v1::DownloadFileResponse>* writer) override {
    const absl::StatusOr<File> file = Open(request->digest(), request->checkpoint_id());
    // A shard that its disk cannot give is as good as damaged.
    const auto fail = [&](const absl::Status& status) {
      const bool is_lost = !request->checkpoint_id().empty() && IsLostFile(status);
      return ToRpc(is_lost ? absl::DataLossError(status.message()) : status);
    };
    if (!file.ok()) return fail(file.status());
    v1::DownloadFileResponse response;
    const int64_t size = file->Size().value_or(0);
    if (request->offset() < 0 || request->offset() > size)
      return ToRpc(absl::OutOfRangeError(absl::StrCat("the file has ", size, " bytes")));
    return fail(
        file->Stream(request->offset(), size - request->offset(), [&](std::string_view bytes) {
          response.set_chunk(bytes);
          return writer->Write(response) ? absl::OkStatus() : absl::CancelledError();
        }));
  }

 private:
  absl::StatusOr<File> Open(const std::string& digest, const std::string& checkpoint = "") const {
    const absl::StatusOr<Path> input = storage_.inputs().Find(digest);
    if (input.ok() && checkpoint.empty()) return File::OpenToRead(*input);
    ASSIGN_OR_RETURN(const std::string folder, store_.FolderOfShard(digest, checkpoint));
    ASSIGN_OR_RETURN(const Path path, folder.empty() ? input : storage_.Locate(folder) / digest);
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

  const Storage& storage_;
  JobStore& store_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeFileService(const Storage& storage, JobStore& store) {
  return std::make_unique<FileService>(storage, store);
}

}  // namespace lockstep
