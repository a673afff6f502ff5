#include "common/io/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/random/random.h"
#include "absl/strings/match.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr std::string_view kDraftPrefix = ".partial-";
constexpr std::string_view kStateLock = "lock";

struct flock WholeFile(File::Lock lock) {
  struct flock request = {};
  request.l_type = F_UNLCK;
  if (lock == File::Lock::kShared) request.l_type = F_RDLCK;
  if (lock == File::Lock::kExclusive) request.l_type = F_WRLCK;
  return request;
}

std::string StampOf(const struct stat& facts) {
  return absl::StrCat(facts.st_size, " ", facts.st_mtim.tv_sec, ".", facts.st_mtim.tv_nsec);
}

}  // namespace

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(name_, other.name_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<File> File::Open(const Path& path, int flags) {
  File file(-1, path.string());
  file.descriptor_ = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (file.descriptor_ < 0) return file.Failure("open");
  return file;
}

absl::StatusOr<File> File::OpenToRead(const Path& path) {
  ASSIGN_OR_RETURN(File file, Open(path, O_RDONLY | O_NONBLOCK));
  struct stat facts = {};
  if (fstat(file.descriptor_, &facts) != 0) return file.Failure("examine");
  if (S_ISDIR(facts.st_mode)) return BadInput(path.string(), " is a folder; a file is needed");
  if (!S_ISREG(facts.st_mode)) return BadInput(path.string(), " is not a regular file");
  return file;
}

absl::StatusOr<File> File::InMemory(std::string_view content) {
  File file(-1, "a file in memory");
  file.descriptor_ = memfd_create("lockstep", MFD_CLOEXEC);
  if (file.descriptor_ < 0) return file.Failure("create");
  RETURN_IF_ERROR(file.WriteAt(0, content));
  return file;
}

Path File::Alias() const { return absl::StrCat("/proc/", getpid(), "/fd/", descriptor_); }

absl::StatusOr<int64_t> File::Size() const {
  struct stat facts = {};
  if (fstat(descriptor_, &facts) != 0) return Failure("examine");
  return facts.st_size;
}

absl::Status File::ReadAt(int64_t offset, int64_t size, void* destination) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(destination) + done, size - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Failure("read");
    if (count == 0) {
      return absl::DataLossError(absl::StrCat(name_, " ends early, at byte ", offset + done));
    }
    done += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ModificationStamp() const {
  struct stat facts = {};
  if (fstat(descriptor_, &facts) != 0) return Failure("examine");
  return StampOf(facts);
}

absl::Status File::WriteAt(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Failure("write");
    bytes.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : Failure("save");
}

absl::Status File::WaitForLock(Lock lock) const {
  struct flock request = WholeFile(lock);
  while (fcntl(descriptor_, F_OFD_SETLKW, &request) != 0) {
    if (errno != EINTR) return Failure("lock");
  }
  return absl::OkStatus();
}

File::Lock File::LockOfOthers() const {
  struct flock request = WholeFile(Lock::kExclusive);
  if (fcntl(descriptor_, F_OFD_GETLK, &request) != 0 || request.l_type == F_UNLCK) {
    return Lock::kNone;
  }
  return request.l_type == F_RDLCK ? Lock::kShared : Lock::kExclusive;
}

bool File::TryLock(Lock lock) const {
  struct flock request = WholeFile(lock);
  return fcntl(descriptor_, F_OFD_SETLK, &request) == 0;
}

absl::Status File::Failure(std::string_view action) const {
  const int cause = errno;
  return absl::ErrnoToStatus(cause, absl::StrCat("cannot ", action, " ", name_));
}

absl::StatusOr<AtomicFile> AtomicFile::Create(const Path& path) {
  const Path draft = path.parent_path() / absl::StrCat(kDraftPrefix, RandomHex());
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (const int cause = errno; descriptor < 0) {
    return absl::ErrnoToStatus(cause, absl::StrCat("cannot create ", path.string()));
  }
  File file(descriptor, path.string());
  file.TryLock(File::Lock::kExclusive);
  return AtomicFile(std::move(file), path, draft);
}

AtomicFile::AtomicFile(AtomicFile&& other) noexcept
    : file_(std::move(other.file_)),
      path_(std::move(other.path_)),
      draft_(std::exchange(other.draft_, {})),
      appended_(other.appended_) {}

AtomicFile::~AtomicFile() {
  if (!draft_.empty()) Remove(draft_);
}

void AtomicFile::RemoveLeftovers(const Path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (!absl::StartsWith(entry.path().filename().string(), kDraftPrefix)) continue;
    const absl::StatusOr<File> draft = File::OpenToRead(entry.path());
    if (draft.ok() && draft->LockOfOthers() == File::Lock::kNone) Remove(entry.path());
  }
}

absl::Status AtomicFile::Append(std::string_view bytes) {
  return WriteAt(std::exchange(appended_, appended_ + std::ssize(bytes)), bytes);
}

absl::Status AtomicFile::WriteAt(int64_t offset, std::string_view bytes) {
  return file_.WriteAt(offset, bytes);
}

absl::Status AtomicFile::Commit() {
  RETURN_IF_ERROR(file_.Sync());
  RETURN_IF_ERROR(Rename(draft_, path_));
  draft_.clear();
  file_.TryLock(File::Lock::kNone);
  return SyncFolder(std::filesystem::absolute(path_).parent_path());
}

absl::StatusOr<std::string> ReadFile(const Path& path, int64_t limit) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  return file.ReadAll(limit);
}

absl::Status WriteFile(const Path& path, std::string_view content) {
  ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(path));
  RETURN_IF_ERROR(file.Append(content));
  return file.Commit();
}

absl::Status MakeFolder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot make the folder ", path.string()));
}

absl::Status MakePrivateFolder(const Path& path) {
  if (Exists(path)) return MakeFolder(path);
  RETURN_IF_ERROR(MakeFolder(path));
  if (chmod(path.c_str(), 0700) == 0) return absl::OkStatus();
  const int cause = errno;
  return absl::ErrnoToStatus(cause,
                             absl::StrCat("cannot make the folder ", path.string(), " private"));
}

absl::Status MakeSubfolder(const Path& path) {
  if (mkdir(path.c_str(), 0777) == 0 || errno == EEXIST) return absl::OkStatus();
  const int cause = errno;
  return absl::ErrnoToStatus(cause, absl::StrCat("cannot make the folder ", path.string()));
}

absl::Status SyncFolder(const Path& path) {
  ASSIGN_OR_RETURN(const File folder, File::Open(path, O_RDONLY));
  return folder.Sync();
}

absl::Status Rename(const Path& from, const Path& to) {
  if (rename(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
  const int cause = errno;
  return absl::ErrnoToStatus(cause, absl::StrCat("cannot save ", to.string()));
}

bool Exists(const Path& path) {
  std::error_code unreadable;
  return std::filesystem::exists(path, unreadable);
}

int64_t FreeBytes(const Path& folder) {
  std::error_code unreadable;
  const std::filesystem::space_info space = std::filesystem::space(folder, unreadable);
  return unreadable ? 0 : static_cast<int64_t>(space.available);
}

absl::StatusOr<Path> ResolveWithin(const Path& root, const Path& path) {
  std::error_code error;
  Path real = std::filesystem::weakly_canonical(path, error);
  if (error) return BadInput("cannot follow ", path.string(), ": ", error.message());
  if (*real.lexically_relative(root).begin() == "..")
    return BadInput(path.string(), " leads out of ", root.string());
  return real;
}

void Remove(const Path& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

absl::StatusOr<std::string> ChangeStamp(const Path& path) {
  struct stat facts = {};
  if (stat(path.c_str(), &facts) == 0)
    return absl::StrCat(StampOf(facts), " ", facts.st_ctim.tv_sec, ".", facts.st_ctim.tv_nsec);
  const int cause = errno;
  return absl::ErrnoToStatus(cause, absl::StrCat("cannot examine ", path.string()));
}

absl::StatusOr<File> ClaimStateFolder(const Path& folder) {
  RETURN_IF_ERROR(MakePrivateFolder(folder));
  ASSIGN_OR_RETURN(File lock, File::Open(folder / kStateLock, O_RDWR | O_CREAT));
  if (!lock.TryLock(File::Lock::kExclusive)) {
    return absl::FailedPreconditionError(absl::StrCat("another daemon is using ", folder.string(),
                                                      "; give each its own --state-dir"));
  }
  return lock;
}

bool IsClaimed(const Path& folder) {
  const absl::StatusOr<File> lock = File::Open(folder / kStateLock, O_RDWR);
  return lock.ok() && lock->LockOfOthers() != File::Lock::kNone;
}

void AllowManyOpenFiles() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string RandomHex() {
  absl::BitGen generator;
  return absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(generator), absl::kZeroPad16));
}

}  // namespace lockstep
