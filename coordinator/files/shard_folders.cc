#include "coordinator/files/shard_folders.h"

#include <fcntl.h>

#include "common/io/digest.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr char kOwnRoot[] = "shards";

}  // namespace

absl::StatusOr<ShardFolders> ShardFolders::Open(Options options,
                                                const std::set<std::string>& folders_in_use) {
  options.state = std::filesystem::absolute(options.state).lexically_normal();
  options.root = options.root.empty() ? options.state / kOwnRoot
                                      : std::filesystem::absolute(options.root).lexically_normal();
  for (const Path folder : folders_in_use) {
    if (!folder.is_absolute() || Exists(folder.parent_path()) ||
        Exists(options.root / folder.filename()))
      continue;
    return absl::FailedPreconditionError(
        absl::StrCat(folder.parent_path().string(),
                     " held checkpoints, and is missing; mount it, give its new place as ",
                     "--checkpoint-dir, or make it anew if they are lost"));
  }
  RETURN_IF_ERROR(MakeFolder(options.root));
  return ShardFolders(std::move(options));
}

void ShardFolders::RemoveLeftovers(const std::set<std::string>& folders_in_use) const {
  // Folders are matched by name, which stays the same if the root is mounted elsewhere.
  std::set<Path> names;
  for (const std::string& folder : folders_in_use) names.insert(Path(folder).filename());
  for (const Path& root : {options_.root, options_.state / kOwnRoot}) {
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(root, absent)) {
      if (!names.contains(entry.path().filename())) Remove(entry.path());
    }
  }
}

absl::Status CheckDiskRoom(const Path& file, size_t bytes) {
  constexpr size_t kSpareBytes = 8 << 20;
  std::error_code unknown;
  if (std::filesystem::space(file.parent_path(), unknown).available >= bytes + kSpareBytes)
    return absl::OkStatus();
  return absl::ErrnoToStatus(ENOSPC, "cannot write " + file.string());
}

absl::Status ShardFolders::WriteShard(const v1::WriteShardRequest& request) const {
  RETURN_IF_ERROR(CheckDigest(request.digest()));
  const Path folder = options_.root / request.attempt_id() / absl::StrCat(request.step());
  RETURN_IF_ERROR(MakeSubfolder(folder));
  const Path path = folder / request.digest();
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_WRONLY | O_CREAT));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  if (request.offset() < 0 || request.offset() > size)
    return absl::DataLossError(absl::StrCat(path.string(), " has only ", size, " bytes so far"));
  RETURN_IF_ERROR(CheckDiskRoom(path, request.chunk().size()));
  RETURN_IF_ERROR(file.WriteAt(request.offset(), request.chunk()));
  if (!request.is_last()) return absl::OkStatus();
  RETURN_IF_ERROR(file.Sync());
  RETURN_IF_ERROR(VerifyFile(path, request.digest()));
  return SyncFolder(folder);
}

bool ShardFolders::HasStep(const std::string& attempt_id, int step) const {
  return Exists(options_.root / attempt_id / absl::StrCat(step)) ||
         Exists(options_.root / absl::StrCat(attempt_id, ".", step));
}

Path ShardFolders::Locate(const std::string& folder) const {
  const Path here = options_.root / Path(folder).filename();
  return !folder.empty() && Exists(here) ? here : options_.state / folder;
}

std::string ShardFolders::LocateShared(const std::string& folder) const {
  const Path path = Locate(folder);
  return options_.is_shared && path.parent_path() == options_.root ? path.string() : "";
}

absl::Status ShardFolders::MakeAttemptFolder(const std::string& attempt_id) const {
  return MakeSubfolder(options_.root / attempt_id);
}

Path ShardFolders::CloseAttemptFolder(const std::string& attempt_id) const {
  // Without the renaming, a rank that is still alive could add files as fast as they are removed.
  const Path open = options_.root / attempt_id;
  const Path closed = options_.root / ("closed-" + attempt_id);
  return Rename(open, closed).ok() ? closed : open;
}

std::string ShardFolders::SharedAttemptFolder(const std::string& attempt_id) const {
  return options_.is_shared ? (options_.root / attempt_id).string() : "";
}

absl::StatusOr<std::string> ShardFolders::Seal(const std::string& attempt_id,
                                               const v1::Checkpoint& checkpoint) const {
  const Path sealed = options_.root / absl::StrCat(attempt_id, ".", checkpoint.step());
  if (!Exists(sealed))
    RETURN_IF_ERROR(Rename(options_.root / attempt_id / absl::StrCat(checkpoint.step()), sealed));
  absl::Status status = SyncFolder(options_.root);
  for (const v1::Checkpoint::Shard& shard : checkpoint.shards())
    status.Update(File::OpenToRead(sealed / shard.digest()).status());
  if (status.ok()) return Portable(sealed);
  Remove(sealed);
  return status;
}

std::string ShardFolders::Portable(const Path& path) const {
  const Path relative = path.lexically_relative(options_.state);
  return *relative.begin() == ".." ? path : relative;
}

}  // namespace lockstep
