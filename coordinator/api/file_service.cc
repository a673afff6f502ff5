#include "absl/time/clock.h"
#include "common/proto_time.h"
#include "common/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/services.h"
#include "coordinator/files/object_keys.h"
#include "lockstep/v1/file_service.grpc.pb.h"

namespace lockstep {
namespace {

using Context = grpc::ServerContext;

class FileService final : public v1::FileService::Service {
 public:
  explicit FileService(Components& components)
      : components_(components), files_(components.files), inputs_(files_.inputs()) {}

  grpc::Status GetFile(Context* context, const v1::GetFileRequest* request,
                       v1::File* file) override {
    return Serve(components_.access, context, Permission::kFetch, file, [&](const Caller& caller) {
      v1::LocateFileRequest source;
      source.set_digest(request->digest());
      const absl::Duration left = absl::FromChrono(context->deadline()) - absl::Now();
      ASSIGN_OR_RETURN(const StoredFile stored,
                       request->only_describes() || caller.token.role() == v1::Token::WORKER
                           ? files_.Find(source, caller.team())
                           : ReserveIfSound(caller.team(), request->digest(), left / 2));
      file->set_digest(request->digest());
      file->set_size_bytes(stored.bytes);
      return absl::OkStatus();
    });
  }

  grpc::Status UploadFile(Context* context, grpc::ServerReader<v1::UploadFileRequest>* reader,
                          v1::File* file) override {
    return Serve(components_.access, context, Permission::kWrite, file, [&](const Caller& caller) {
      v1::UploadFileRequest request;
      reader->Read(&request);
      file->set_digest(request.digest());
      const auto receive = [&](ByteSink sink) {
        do {
          file->set_size_bytes(file->size_bytes() + std::ssize(request.chunk()));
          RETURN_IF_ERROR(components_.access.Recheck(caller));
          RETURN_IF_ERROR(CheckSize(*file));
          RETURN_IF_ERROR(Within(
              "on the coordinator",
              CheckDiskRoom(inputs_.files().folder() / file->digest(), request.chunk().size())));
          RETURN_IF_ERROR(sink(request.chunk()));
        } while (reader->Read(&request));
        return absl::OkStatus();
      };
      return inputs_.Reserve(caller.team(), file->digest(),
                             [&] { return inputs_.files().Put(file->digest(), receive); });
    });
  }

  grpc::Status DownloadFile(Context* context, const v1::DownloadFileRequest* request,
                            grpc::ServerWriter<v1::DownloadFileResponse>* writer) override {
    const auto download = [&](const Caller& caller) {
      absl::Status sent = Send(caller, *request, *writer);
      const bool is_lost = !request->checkpoint_id().empty() && IsLostFile(sent);
      return is_lost ? absl::DataLossError(sent.message()) : sent;
    };
    return Serve(components_.access, context, Permission::kFetch, writer, download);
  }

  grpc::Status LocateFile(Context* context, const v1::LocateFileRequest* request,
                          v1::FileLocation* location) override {
    return Fetch(context, location, [&](const Caller& caller) {
      ASSIGN_OR_RETURN(const StoredFile stored, files_.Find(*request, caller.team()));
      location->set_name(stored.name);
      location->set_size_bytes(stored.bytes);
      if (stored.key.empty()) return absl::OkStatus();
      ASSIGN_OR_RETURN(*location->mutable_url(), files_.objects()->bucket().SignGet(stored.key));
      return absl::OkStatus();
    });
  }

  grpc::Status StartUpload(Context* context, const v1::StartUploadRequest* request,
                           v1::Upload* upload) override {
    const auto start = [&](const Caller& caller) -> absl::StatusOr<v1::Upload> {
      if (files_.objects() != nullptr)
        return files_.objects()->StartUpload(caller.team(), *request);
      // Tokens only save time, and must not take the room that checkpoints need.
      if (request->shard().step() < 0 &&
          request->file().size_bytes() > FreeBytes(files_.folders().root()) / 10)
        return absl::ResourceExhaustedError("they would take over a tenth of the free disk space");
      return v1::Upload();
    };
    return Upload(context, *request, upload, start);
  }

  grpc::Status SignPart(Context* context, const v1::SignPartRequest* request,
                        v1::FileLocation* location) override {
    return Upload(context, request->upload().request(), location, [&](const Caller& caller) {
      RETURN_IF_ERROR(CheckHasObjects());
      ASSIGN_OR_RETURN(*location->mutable_url(),
                       files_.objects()->SignPart(caller.team(), *request));
      return absl::OkStatus();
    });
  }

  grpc::Status FinishUpload(Context* context, const v1::FinishUploadRequest* request,
                            v1::File* file) override {
    const v1::StartUploadRequest& start = request->upload().request();
    return Upload(context, start, file, [&](const Caller& caller) {
      RETURN_IF_ERROR(CheckHasObjects());
      *file = start.file();
      const auto finish = [&] { return files_.objects()->FinishUpload(caller.team(), *request); };
      if (start.has_shard()) return finish().status();
      const std::string name = ObjectName(caller.team(), file->digest());
      return inputs_.Reserve(caller.team(), name, [&]() -> absl::Status {
        ASSIGN_OR_RETURN(const ObjectStorage::Finished done, finish());
        return inputs_.AddObject(
            {.name = name, .bytes = done.object.bytes, .key = done.key, .etag = done.object.etag});
      });
    });
  }

  grpc::Status RenewHold(Context* context, const v1::RenewHoldRequest* request,
                         v1::Hold* hold) override {
    return Fetch(context, hold, [&](const Caller& caller) {
      *hold->mutable_duration() = ToProto(files_.holds().duration());
      const Holds::Id id = {caller.team(), request->id()};
      if (!request->ends()) return files_.holds().Renew(id);
      RETURN_IF_ERROR(files_.holds().End(id));
      components_.janitor.Wake();
      return absl::OkStatus();
    });
  }

 private:
  template <typename Response, typename Handler>
  grpc::Status Fetch(const Context* context, Response* response, Handler handle) {
    return Serve(components_.access, context, Permission::kFetch, response, handle);
  }

  // Serves one call of an upload, if the caller may write that file at this moment.
  template <typename Response, typename Handler>
  grpc::Status Upload(const Context* context, const v1::StartUploadRequest& start,
                      Response* response, Handler handle) {
    const Permission permission = start.has_shard() ? Permission::kWork : Permission::kWrite;
    return Serve(components_.access, context, permission, response,
                 [&](const Caller& caller) -> decltype(handle(caller)) {
                   RETURN_IF_ERROR(start.has_shard() ? CheckAttempt(start.shard())
                                                     : CheckSize(start.file()));
                   return handle(caller);
                 });
  }

  absl::Status CheckAttempt(const v1::StartUploadRequest::Shard& shard) const {
    return components_.cluster->worker_requests()
        .FindAttempt(shard.lease_id(), shard.attempt_id())
        .status();
  }

  absl::Status CheckSize(const v1::File& file) const {
    if (file.size_bytes() <= components_.max_upload_bytes) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat("the coordinator's --max-upload-size is ",
                                                     components_.max_upload_bytes,
                                                     " bytes; put the file in a data root"));
  }

  absl::Status CheckHasObjects() const {
    if (files_.objects() != nullptr) return absl::OkStatus();
    return absl::FailedPreconditionError("the coordinator has no object storage; use UploadFile");
  }

  absl::StatusOr<StoredFile> ReserveIfSound(const std::string& team, const std::string& digest,
                                            absl::Duration patience) const {
    ASSIGN_OR_RETURN(const StoredFile stored, files_.FindForJob(team, digest, !team.empty()));
    RETURN_IF_ERROR(inputs_.Reserve(team, stored.name, [&]() -> absl::Status {
      // Until now the file was not pinned, and may have been removed.
      ASSIGN_OR_RETURN(const StoredFile pinned, files_.FindForJob(team, digest, !team.empty()));
      return files_.Verify(pinned, absl::Now() + patience);
    }));
    return stored;
  }

  absl::Status Send(const Caller& caller, const v1::DownloadFileRequest& request,
                    grpc::ServerWriter<v1::DownloadFileResponse>& writer) const {
    v1::LocateFileRequest source;
    source.set_digest(request.digest());
    source.set_checkpoint_id(request.checkpoint_id());
    source.set_team(request.team());
    ASSIGN_OR_RETURN(const StoredFile file, files_.Find(source, caller.team()));
    if (request.offset() < 0 || request.offset() > file.bytes || request.length() < 0 ||
        request.length() > file.bytes - request.offset())
      return absl::OutOfRangeError(absl::StrCat("the file has ", file.bytes, " bytes"));
    const int64_t length = request.has_length() ? request.length() : file.bytes - request.offset();
    v1::DownloadFileResponse response;
    return files_.Read(file, request.offset(), length, [&](std::string_view bytes) {
      RETURN_IF_ERROR(components_.access.Recheck(caller));
      response.set_chunk(bytes);
      return writer.Write(response) ? absl::OkStatus() : absl::CancelledError();
    });
  }

  Components& components_;
  FileStore& files_;
  InputStore& inputs_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeFileService(Components& components) {
  return std::make_unique<FileService>(components);
}

}  // namespace lockstep
