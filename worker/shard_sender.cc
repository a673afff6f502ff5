#include "worker/shard_sender.h"

#include <set>

#include "common/formats/blocks.h"
#include "common/io/digest.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::Status SendChunks(StorageLink& link, v1::WriteShardRequest request, const Readable& file) {
  constexpr int64_t kChunkBytes = 4 << 20;
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  for (int64_t offset = 0; offset < size; offset += kChunkBytes) {
    std::string& chunk = *request.mutable_chunk();
    chunk.resize(std::min(kChunkBytes, size - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, std::ssize(chunk), chunk.data()));
    request.set_offset(offset);
    request.set_is_last(offset + kChunkBytes >= size);
    RETURN_IF_ERROR(link.Call(&StorageLink::Stub::WriteShard, request).status());
  }
  return absl::OkStatus();
}

absl::Status SendOnce(StorageLink& link, const AttemptName& attempt, int step,
                      const std::string& digest, const Readable& file) {
  v1::StartUploadRequest upload;
  *upload.mutable_shard() = attempt.In<v1::StartUploadRequest::Shard>();
  upload.mutable_shard()->set_step(step);
  upload.mutable_file()->set_digest(digest);
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  upload.mutable_file()->set_size_bytes(size);
  ASSIGN_OR_RETURN(const bool is_stored, link.files().UploadObject(file, upload));
  if (is_stored) return absl::OkStatus();
  auto request = attempt.In<v1::WriteShardRequest>();
  request.set_step(step);
  request.set_digest(digest);
  return SendChunks(link, request, file);
}

}  // namespace

absl::Status SendShard(StorageLink& link, const AttemptName& attempt, int step,
                       const std::string& digest, const Readable& file) {
  absl::Status sent = SendOnce(link, attempt, step, digest, file);
  // A coordinator or a store whose host went down has lost the bytes that were not on its disk yet.
  if (absl::IsDataLoss(sent) || absl::IsNotFound(sent))
    return SendOnce(link, attempt, step, digest, file);
  return sent;
}

absl::Status SendShards(StorageLink& link, const AttemptName& attempt, const v1::Checkpoint& part,
                        const Path& folder) {
  std::set<std::string> sent;
  for (const v1::Checkpoint::Shard& shard : part.shards()) {
    if (!sent.insert(shard.digest()).second) continue;
    RETURN_IF_ERROR(CheckDigest(shard.digest()));
    ASSIGN_OR_RETURN(File file, File::OpenToRead(folder / shard.digest()));
    const CheckedFile checked(std::make_shared<const File>(std::move(file)), shard.blocks());
    RETURN_IF_ERROR(SendShard(link, attempt, part.step(), shard.digest(), checked));
  }
  Remove(folder);
  return absl::OkStatus();
}

}  // namespace lockstep
