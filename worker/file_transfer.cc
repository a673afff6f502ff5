#include "worker/file_transfer.h"

#include "common/io/digest.h"
#include "common/net/file_client.h"
#include "common/status.h"

namespace lockstep {

using Stub = v1::WorkerService::Stub;

FileTransfer::FileTransfer(const WorkerContext& context, std::string lease, std::string attempt_id,
                           Path scratch)
    : context_(context),
      lease_(std::move(lease)),
      attempt_id_(std::move(attempt_id)),
      scratch_(std::move(scratch)),
      stub_(context.transfers) {}

absl::StatusOr<v1::Checkpoint> FileTransfer::FetchManifest() {
  v1::GetRestorePointRequest request;
  request.set_lease_id(lease_);
  request.set_attempt_id(attempt_id_);
  ASSIGN_OR_RETURN(restore_, link_.Call(stub_, &Stub::GetRestorePoint, request));
  return restore_.checkpoint();
}

absl::StatusOr<Path> FileTransfer::FetchShard(const std::string& digest) {
  Fetch& fetch = [&]() -> Fetch& {
    const absl::MutexLock lock(mutex_);
    return fetches_[digest];
  }();
  const absl::MutexLock lock(fetch.mutex);
  if (!fetch.result) fetch.result = FetchShardOnce(digest);
  return *fetch.result;
}

absl::StatusOr<Path> FileTransfer::FetchShardOnce(const std::string& digest) {
  RETURN_IF_ERROR(CheckDigest(digest));
  if (!restore_.folder().empty()) {
    const Path path = Path(restore_.folder()) / digest;
    const absl::Status verified = VerifyFile(path, digest);
    if (verified.ok()) return path;
    return IsLostFile(verified) ? absl::DataLossError(verified.message()) : verified;
  }
  v1::DownloadFileRequest request;
  request.set_digest(digest);
  request.set_checkpoint_id(restore_.checkpoint().id());
  RETURN_IF_ERROR(MakeFolder(scratch_ / "restore"));
  const DigestStore store(scratch_ / "restore");
  FileClient files(context_.transfers);
  RETURN_IF_ERROR(store.Put(digest, [&](ByteSink sink) {
    return link_.Retry(
        [&](grpc::ClientContext& rpc) { return files.Download(rpc, request, sink); });
  }));
  return store.Find(digest);
}

absl::Status FileTransfer::SendShards(const v1::Checkpoint& part, const Path& folder) {
  std::set<std::string> digests;
  for (const v1::Checkpoint::Shard& shard : part.shards()) digests.insert(shard.digest());
  for (const std::string& digest : digests) {
    RETURN_IF_ERROR(CheckDigest(digest));
    ASSIGN_OR_RETURN(const File file, File::OpenToRead(folder / digest));
    absl::Status sent = SendShard(part.step(), digest, file);
    // A coordinator whose host went down has lost the chunks that were not on its disk yet.
    if (absl::IsDataLoss(sent)) sent = SendShard(part.step(), digest, file);
    RETURN_IF_ERROR(sent);
  }
  Remove(folder);
  return absl::OkStatus();
}

absl::Status FileTransfer::SendShard(int step, const std::string& digest, const File& file) {
  constexpr int64_t kChunkBytes = 4 << 20;
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  v1::WriteShardRequest request;
  request.set_lease_id(lease_);
  request.set_attempt_id(attempt_id_);
  request.set_step(step);
  request.set_digest(digest);
  for (int64_t offset = 0; offset < size; offset += kChunkBytes) {
    std::string& chunk = *request.mutable_chunk();
    chunk.resize(std::min(kChunkBytes, size - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, std::ssize(chunk), chunk.data()));
    request.set_offset(offset);
    request.set_is_last(offset + kChunkBytes >= size);
    RETURN_IF_ERROR(link_.Call(stub_, &Stub::WriteShard, request).status());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
