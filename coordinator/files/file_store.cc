#include "coordinator/files/file_store.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/io/digest.h"
#include "common/status.h"
#include "common/transfer/signed_urls.h"
#include "coordinator/files/object_keys.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<FileStore>> FileStore::Open(const Options& options,
                                                           std::unique_ptr<ObjectStorage> objects,
                                                           Stores& stores) {
  ASSIGN_OR_RETURN(const std::set<std::string> in_use, stores.FoldersInUse());
  ASSIGN_OR_RETURN(ShardFolders folders, ShardFolders::Open(options.folders, in_use));
  RETURN_IF_ERROR(MakeFolder(folders.state() / "files"));
  std::unique_ptr<FileStore> store(
      new FileStore(options, std::move(folders), std::move(objects), stores));
  RETURN_IF_ERROR(store->inputs_.AdoptRestoredObjects(store->folders_.state()));
  RETURN_IF_ERROR(store->holds_.ExtendAll());
  return store;
}

int64_t FileStore::FreeBytes() const {
  return std::min(lockstep::FreeBytes(folders_.state()), lockstep::FreeBytes(folders_.root()));
}

absl::Status FileStore::RemoveLeftovers() {
  Remove(scratch());
  AtomicFile::RemoveLeftovers(inputs_.files().folder());
  ASSIGN_OR_RETURN(std::set<std::string> in_use, stores_.FoldersInUse());
  ASSIGN_OR_RETURN(const std::vector<std::string> held, holds_.HeldFolders());
  in_use.insert(held.begin(), held.end());
  folders_.RemoveLeftovers(in_use);
  return absl::OkStatus();
}

absl::StatusOr<std::string> FileStore::Seal(const std::string& attempt_id,
                                            const v1::Checkpoint& checkpoint) const {
  // The attempt may have begun before the coordinator was given object storage.
  if (objects_ == nullptr || folders_.HasStep(attempt_id, checkpoint.step()))
    return folders_.Seal(attempt_id, checkpoint);
  // FinishUpload has confirmed each shard before its rank's part was reported.
  return BucketFolder(attempt_id, checkpoint.step());
}

absl::StatusOr<StoredFile> FileStore::FindShard(const std::string& folder,
                                                const std::string& digest) const {
  if (!IsBucketFolder(folder)) {
    const Path path = folders_.Locate(folder) / digest;
    ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
    ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
    return StoredFile{digest, bytes, path};
  }
  if (objects_ == nullptr) return NoSuchFile(digest);
  const std::string key = FolderPrefix(folder) + digest;
  ASSIGN_OR_RETURN(const Bucket::Object object, objects_->Describe(key));
  return StoredFile{.name = digest, .bytes = object.bytes, .key = key};
}

absl::StatusOr<StoredFile> FileStore::Find(const v1::LocateFileRequest& request,
                                           const std::string& team) {
  const std::string& digest = request.digest();
  RETURN_IF_ERROR(CheckDigest(digest));
  // A worker gets no more for a team's job than that team would get. Otherwise a job whose own copy
  // of an input had false bytes, and was dropped for that, would be given someone else's file.
  const std::string& owner = team.empty() ? request.team() : team;
  absl::StatusOr<StoredFile> file = inputs_.Resolve(owner, digest, !owner.empty());
  if (absl::IsNotFound(file.status()) && owner.empty()) file = inputs_.FindAnyObject(digest);
  const std::string& checkpoint = request.checkpoint_id();
  if (file.ok() && checkpoint.empty()) return file;

  ASSIGN_OR_RETURN(
      const std::string folder,
      stores_.checkpoints().FolderOfShard(digest, checkpoint, checkpoint.empty() ? owner : team));
  if (!folder.empty()) file = FindShard(folder, digest);
  // A shard that cannot be read counts as damaged, so that the run falls back to an older one.
  const bool is_lost = !checkpoint.empty() && IsLostFile(file.status());
  return is_lost ? absl::DataLossError(file.status().message()) : file;
}

absl::StatusOr<StoredFile> FileStore::FindForJob(const std::string& team, const std::string& digest,
                                                 bool must_own) {
  absl::StatusOr<StoredFile> input = inputs_.Resolve(team, digest, must_own);
  if (!absl::IsNotFound(input.status())) return input;
  ASSIGN_OR_RETURN(const std::string folder,
                   stores_.checkpoints().FolderOfShard(digest, "", must_own ? team : ""));
  return folder.empty() || IsBucketFolder(folder) ? input : FindShard(folder, digest);
}

absl::Status FileStore::KeepAsInput(const StoredFile& file) const {
  if (!file.key.empty() || inputs_.files().Find(file.name).ok()) return absl::OkStatus();
  return inputs_.files().Put(file.name,
                             [&](ByteSink sink) { return Read(file, 0, file.bytes, sink); });
}

absl::Status FileStore::Verify(const StoredFile& file, absl::Time deadline) const {
  absl::Status damaged = absl::NotFoundError(
      absl::StrCat("the stored copy of ", DigestInName(file.name), " is damaged"));
  if (!file.key.empty()) {
    ASSIGN_OR_RETURN(const Bucket::Object object, objects_->Describe(file.key));
    return object.bytes == file.bytes && object.etag == file.etag ? absl::OkStatus() : damaged;
  }
  Digester digester;
  const absl::Status read = Read(file, 0, file.bytes, [&](std::string_view bytes) {
    digester.Add(bytes);
    return absl::Now() < deadline ? absl::OkStatus() : absl::DeadlineExceededError("");
  });
  if (absl::IsDeadlineExceeded(read)) return absl::OkStatus();
  if (!IsLostFile(read)) RETURN_IF_ERROR(read);
  return digester.Finish() == file.name ? absl::OkStatus() : damaged;
}

absl::Status FileStore::Read(const StoredFile& file, int64_t offset, int64_t size,
                             ByteSink sink) const {
  if (file.key.empty()) {
    ASSIGN_OR_RETURN(const File opened, File::OpenToRead(file.path));
    return opened.Stream(offset, size, sink);
  }
  constexpr int64_t kChunkBytes = 2 << 20;
  for (const int64_t end = offset + size; offset < end; offset += kChunkBytes) {
    ASSIGN_OR_RETURN(const std::string url, objects_->bucket().SignGet(file.key));
    ASSIGN_OR_RETURN(
        const std::string bytes,
        GetRange(url, offset, std::min(kChunkBytes, end - offset), [] { return true; }));
    RETURN_IF_ERROR(sink(bytes));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
