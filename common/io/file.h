// Files, with errors that name the path and the cause.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace lockstep {

using Path = std::filesystem::path;

// Takes the next bytes of a stream.
using ByteSink = absl::FunctionRef<absl::Status(std::string_view)>;

// Owns a descriptor, which child processes do not inherit. Reads are thread-safe.
class File {
 public:
  enum class Lock : uint8_t { kNone, kShared, kExclusive };

  File() = default;
  File(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  // `flags` are those of open(2).
  static absl::StatusOr<File> Open(const Path& path, int flags);
  // Refuses all but regular files, since a pipe or a device might never end.
  static absl::StatusOr<File> OpenToRead(const Path& path);
  // A nameless file that holds `content`.
  static absl::StatusOr<File> InMemory(std::string_view content);

  int descriptor() const { return descriptor_; }
  // A path by which this user's processes can open it while this object lives, even with no name.
  Path Alias() const;
  absl::StatusOr<int64_t> Size() const;

  // Reads exactly `size` bytes; DataLoss if the file ends first.
  absl::Status ReadAt(int64_t offset, int64_t size, void* destination) const;
  // Passes `size` bytes to `sink`, at most 1 MiB at a time.
  absl::Status Stream(int64_t offset, int64_t size, ByteSink sink) const;
  absl::Status StreamAll(ByteSink sink) const;
  // The whole file; InvalidArgument if it has more than `limit` bytes.
  absl::StatusOr<std::string> ReadAll(int64_t limit) const;
  absl::Status WriteAt(int64_t offset, std::string_view bytes) const;
  // Makes what was written durable; for a folder, its entries.
  absl::Status Sync() const;

  // Advisory locks, which end with this object or its process. Lock::kNone unlocks.
  absl::Status WaitForLock(Lock lock) const;
  // The lock that someone else holds.
  Lock LockOfOthers() const;
  bool TryLock(Lock lock) const;

 private:
  absl::Status Failure(std::string_view action) const;

  int descriptor_ = -1;
  std::string name_;
};

// A file that appears under its name whole and durable, or not at all.
class AtomicFile {
 public:
  static absl::StatusOr<AtomicFile> Create(const Path& path);
  AtomicFile(AtomicFile&& other) noexcept;
  // Removes what was written, unless it was committed.
  ~AtomicFile();

  // Removes what crashed writers left in `folder`. Those at work keep their files.
  static void RemoveLeftovers(const Path& folder);

  absl::Status Append(std::string_view bytes);
  absl::Status WriteAt(int64_t offset, std::string_view bytes);
  absl::Status Commit();

 private:
  AtomicFile(File file, Path path, Path draft)
      : file_(std::move(file)), path_(std::move(path)), draft_(std::move(draft)) {}

  File file_;
  Path path_;
  Path draft_;
  int64_t appended_ = 0;
};

absl::StatusOr<std::string> ReadFile(const Path& path, int64_t limit);
absl::Status WriteFile(const Path& path, std::string_view content);
absl::Status MakeFolder(const Path& path);
// The same, and closed to other users if it is new.
absl::Status MakePrivateFolder(const Path& path);
// Like MakeFolder, in a parent that must exist already.
absl::Status MakeSubfolder(const Path& path);
absl::Status SyncFolder(const Path& path);
absl::Status Rename(const Path& from, const Path& to);
bool Exists(const Path& path);
// The room on a folder's disk.
int64_t FreeBytes(const Path& folder);
// Follows all links in `path`. InvalidArgument if that leads out of `root`, which must have none.
absl::StatusOr<Path> ResolveWithin(const Path& root, const Path& path);
// Removes a file or a folder with its content, as far as it can.
void Remove(const Path& path);

// Makes a daemon's state folder and holds its lock for the life of the result.
// FailedPrecondition if another daemon has it.
absl::StatusOr<File> ClaimStateFolder(const Path& folder);
// Whether a daemon holds the folder.
bool IsClaimed(const Path& folder);

// Lets this process and its children open as many files as the system allows. A model may have one
// for each tensor.
void AllowManyOpenFiles();

// 16 random hexadecimal digits.
std::string RandomHex();

}  // namespace lockstep
