#include "common/net/file_client.h"

#include "common/net/rpc.h"
#include "common/status.h"

namespace lockstep {

absl::Status FileClient::Upload(const Path& path, const std::string& digest,
                                absl::FunctionRef<absl::Status()> go_on) {
  v1::GetFileRequest query;
  query.set_digest(digest);
  const absl::Status known = Call(stub_, &v1::FileService::Stub::GetFile, query).status();
  if (!absl::IsNotFound(known)) return known;

  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  grpc::ClientContext context;
  v1::File stored;
  const auto writer = stub_.UploadFile(&context, &stored);
  v1::UploadFileRequest request;
  request.set_digest(digest);
  bool open = writer->Write(request);
  request.clear_digest();
  const absl::Status read = file.StreamAll([&](std::string_view bytes) {
    RETURN_IF_ERROR(go_on());
    request.set_chunk(bytes);
    open = open && writer->Write(request);
    return open ? absl::OkStatus() : absl::AbortedError("the coordinator ended the upload");
  });
  if (open && !read.ok()) {
    context.TryCancel();
    writer->Finish();
    return read;
  }
  writer->WritesDone();
  return FromRpc(writer->Finish());
}

absl::Status FileClient::Download(grpc::ClientContext& context, v1::DownloadFileRequest& request,
                                  ByteSink sink) {
  return ReadAll(context, *stub_.DownloadFile(&context, request), [&](const auto& response) {
    request.set_offset(request.offset() + std::ssize(response.chunk()));
    return sink(response.chunk());
  });
}

}  // namespace lockstep
