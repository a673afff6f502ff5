// Files, with errors that name the path and the cause.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/io/readable.h"

namespace lockstep {

using Path = std::filesystem::path;

// Owns a file descriptor, which child processes do not inherit. Reads are thread-safe.
class File final : public Readable {
 public:
  enum class Lock : uint8_t { kNone, kShared, kExclusive };

  File() = default;
  File(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File() override;

  // `flags` are those of open(2).
  static absl::StatusOr<File> Open(const Path& path, int flags);
  // Opens a regular file. It refuses anything else, since a pipe or a device might never end.
  static absl::StatusOr<File> OpenToRead(const Path& path);
  // Creates a file in memory that has no name and holds `content`.
  static absl::StatusOr<File> InMemory(std::string_view content);

  int descriptor() const { return descriptor_; }
  // A path by which this user's processes can open the file while this object lives, even if the
  // file has no name.
  Path Alias() const;
  const std::string& name() const override { return name_; }
  absl::StatusOr<int64_t> Size() const override;
  absl::Status ReadAt(int64_t offset, int64_t size, void* destination) const override;

  // The file's size and modification time as text, which a write to the file changes.
  absl::StatusOr<std::string> ModificationStamp() const;

  absl::Status WriteAt(int64_t offset, std::string_view bytes) const;
  // Makes what was written durable. For a folder, it makes the folder's entries durable.
  absl::Status Sync() const;

  // Takes an advisory lock on the whole file, which ends with this object or its process.
  // Lock::kNone unlocks.
  absl::Status WaitForLock(Lock lock) const;
  // The kind of lock that another File holds on the same file, in this process or another.
  Lock LockOfOthers() const;
  // As WaitForLock, but returns false instead of waiting.
  bool TryLock(Lock lock) const;

 private:
  absl::Status Failure(std::string_view action) const;

  int descriptor_ = -1;
  std::string name_;
};

// Writes a file so that it appears under its name complete and durable, or not at all.
class AtomicFile {
 public:
  static absl::StatusOr<AtomicFile> Create(const Path& path);
  AtomicFile(AtomicFile&& other) noexcept;
  // Removes what was written, unless it was committed.
  ~AtomicFile();

  // Removes the drafts that crashed writers left in `folder`. Drafts of live writers are kept.
  static void RemoveLeftovers(const Path& folder);

  absl::Status Append(std::string_view bytes);
  absl::Status WriteAt(int64_t offset, std::string_view bytes);
  // Opens what has been written. The result stays valid after Commit.
  absl::StatusOr<File> OpenToRead() const { return File::OpenToRead(draft_); }

  // Makes the content durable, and then gives it its name, replacing any earlier file.
  absl::Status Commit();

 private:
  AtomicFile(File file, Path path, Path draft)
      : file_(std::move(file)), path_(std::move(path)), draft_(std::move(draft)) {}

  File file_;
  Path path_;
  Path draft_;
  int64_t appended_ = 0;
};

// Returns a file's content, or InvalidArgument if it has more than `limit` bytes.
absl::StatusOr<std::string> ReadFile(const Path& path, int64_t limit);
// Writes a file as an AtomicFile.
absl::Status WriteFile(const Path& path, std::string_view content);
// Makes a folder and any missing parents. The folder may exist already.
absl::Status MakeFolder(const Path& path);
// As MakeFolder, but a new folder is closed to other users.
absl::Status MakePrivateFolder(const Path& path);
// As MakeFolder, but the parent must exist already.
absl::Status MakeSubfolder(const Path& path);
absl::Status SyncFolder(const Path& path);
absl::Status Rename(const Path& from, const Path& to);
bool Exists(const Path& path);
// The free space on a folder's disk, or 0 if it cannot be found out.
int64_t FreeBytes(const Path& folder);
// Resolves all symbolic links in `path`, and returns InvalidArgument if the result lies outside
// `root`. `root` must itself be free of links.
absl::StatusOr<Path> ResolveWithin(const Path& root, const Path& path);
// Removes a file, or a folder with its content. Errors are ignored.
void Remove(const Path& path);

// The size and all times of a file, as text. It changes whenever the file may have, even if a
// program sets the modification time back, and is the same on all hosts that share the file system.
absl::StatusOr<std::string> ChangeStamp(const Path& path);

// Makes a daemon's state folder, and locks it for as long as the returned file lives. Returns
// FailedPrecondition if another daemon has locked it.
absl::StatusOr<File> ClaimStateFolder(const Path& folder);
// Whether a daemon has locked the state folder.
bool IsClaimed(const Path& folder);

// Raises the limit on open files to the system's maximum, for this process and its children. A
// model may have a file for each tensor.
void AllowManyOpenFiles();

// 16 random hexadecimal digits.
std::string RandomHex();

}  // namespace lockstep
