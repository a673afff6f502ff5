#include "common/io/digest.h"
#include "common/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "lockstep/v1/file_service.grpc.pb.h"

namespace lockstep {
namespace {

class FileService final : public v1::FileService::Service {
 public:
  explicit FileService(Components& components)
      : components_(components), inputs_(components.files.inputs()) {}

  grpc::Status GetFile(grpc::ServerContext* context, const v1::GetFileRequest* request,
                       v1::File* file) override {
    return Serve(components_.access, context, Permission::kFetch, file, [&](const Caller& caller) {
      const auto describe = [&]() -> absl::Status {
        ASSIGN_OR_RETURN(const File stored, Open(caller, request->digest(), ""));
        ASSIGN_OR_RETURN(const int64_t size, stored.Size());
        file->set_digest(request->digest());
        file->set_size_bytes(size);
        return absl::OkStatus();
      };
      if (request->only_describes() || caller.token.role() == v1::Token::WORKER) return describe();
      return inputs_.Reserve(caller.team(), request->digest(), describe);
    });
  }

  grpc::Status UploadFile(grpc::ServerContext* context,
                          grpc::ServerReader<v1::UploadFileRequest>* reader,
                          v1::File* file) override {
    return Serve(components_.access, context, Permission::kWrite, file, [&](const Caller& caller) {
      v1::UploadFileRequest request;
      reader->Read(&request);
      file->set_digest(request.digest());
      const auto receive = [&](ByteSink sink) {
        do {
          file->set_size_bytes(file->size_bytes() + std::ssize(request.chunk()));
          RETURN_IF_ERROR(components_.access.Recheck(caller));
          RETURN_IF_ERROR(CheckRoom(*file, request.chunk().size()));
          RETURN_IF_ERROR(sink(request.chunk()));
        } while (reader->Read(&request));
        return absl::OkStatus();
      };
      return inputs_.Reserve(caller.team(), file->digest(),
                             [&] { return inputs_.files().Put(file->digest(), receive); });
    });
  }

  grpc::Status DownloadFile(grpc::ServerContext* context, const v1::DownloadFileRequest* request,
                            grpc::ServerWriter<v1::DownloadFileResponse>* writer) override {
    const auto download = [&](const Caller& caller) {
      absl::Status sent = Send(caller, *request, *writer);
      // A shard that cannot be read counts as damaged, so that the run falls back to an older one.
      const bool is_lost = !request->checkpoint_id().empty() && IsLostFile(sent);
      return is_lost ? absl::DataLossError(sent.message()) : sent;
    };
    return Serve(components_.access, context, Permission::kFetch, writer, download);
  }

 private:
  absl::Status CheckRoom(const v1::File& file, size_t chunk_bytes) const {
    if (file.size_bytes() > components_.max_upload_bytes) {
      return absl::ResourceExhaustedError(absl::StrCat("the coordinator's --max-upload-size is ",
                                                       components_.max_upload_bytes,
                                                       " bytes; put the file in a data root"));
    }
    return Within("on the coordinator",
                  FileStore::CheckRoom(inputs_.files().folder() / file.digest(), chunk_bytes));
  }

  absl::StatusOr<File> Open(const Caller& caller, const std::string& digest,
                            const std::string& checkpoint) const {
    RETURN_IF_ERROR(CheckDigest(digest));
    if (!caller.team().empty()) RETURN_IF_ERROR(inputs_.CheckOwner(caller.team(), digest));
    const absl::StatusOr<Path> input = inputs_.files().Find(digest);
    if (input.ok() && checkpoint.empty()) return File::OpenToRead(*input);
    ASSIGN_OR_RETURN(const std::string folder,
                     components_.stores.checkpoints().FolderOfShard(digest, checkpoint));
    ASSIGN_OR_RETURN(const Path path,
                     folder.empty() ? input : components_.files.Locate(folder) / digest);
    return File::OpenToRead(path);
  }

  absl::Status Send(const Caller& caller, const v1::DownloadFileRequest& request,
                    grpc::ServerWriter<v1::DownloadFileResponse>& writer) const {
    ASSIGN_OR_RETURN(const File file, Open(caller, request.digest(), request.checkpoint_id()));
    ASSIGN_OR_RETURN(const int64_t size, file.Size());
    if (request.offset() < 0 || request.offset() > size)
      return absl::OutOfRangeError(absl::StrCat("the file has ", size, " bytes"));
    v1::DownloadFileResponse response;
    return file.Stream(request.offset(), size - request.offset(), [&](std::string_view bytes) {
      RETURN_IF_ERROR(components_.access.Recheck(caller));
      response.set_chunk(bytes);
      return writer.Write(response) ? absl::OkStatus() : absl::CancelledError();
    });
  }

  Components& components_;
  InputStore& inputs_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeFileService(Components& components) {
  return std::make_unique<FileService>(components);
}

}  // namespace lockstep
