#include "client/backup.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/hold.h"
#include "client/service.h"
#include "client/signal_catcher.h"
#include "common/formats/state_folder.h"
#include "common/io/digest.h"
#include "common/io/json.h"
#include "common/spec/names.h"
#include "common/status.h"
#include "common/version.h"
#include "display/units.h"

namespace lockstep {
namespace {

absl::Status CheckEntry(const std::string& path) {
  const std::vector<std::string_view> steps = absl::StrSplit(path, '/');
  const bool is_input = steps.size() == 2 && steps[0] == "files";
  const bool is_shard = steps.size() == 3 && steps[0] == "shards" && !steps[1].starts_with('.') &&
                        CheckPlainName("", steps[1]).ok();
  if (path == kDatabaseFile || ((is_input || is_shard) && CheckDigest(steps.back()).ok()))
    return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("a backup has no such file as ", path));
}

// Writes files one after another below a folder, and keeps each only if its bytes have the stated
// digest.
class Receiver {
 public:
  explicit Receiver(Path folder) : folder_(std::move(folder)) {}

  absl::Status Begin(const std::string& path, const std::string& digest) {
    RETURN_IF_ERROR(End());
    RETURN_IF_ERROR(CheckEntry(path));
    RETURN_IF_ERROR(MakeFolder((folder_ / path).parent_path()));
    ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder_ / path));
    open_.emplace(std::move(file), path, digest);
    return absl::OkStatus();
  }

  absl::Status Append(std::string_view bytes) {
    RETURN_IF_ERROR(SignalCatcher::Check());
    if (!open_) return absl::OkStatus();
    open_->digester.Add(bytes);
    bytes_ += std::ssize(bytes);
    return open_->file.Append(bytes);
  }

  absl::Status End() {
    if (!open_) return absl::OkStatus();
    const absl::Cleanup close = [&] { open_.reset(); };
    if (open_->digester.Finish() != open_->digest) {
      losses.push_back(open_->path + " is damaged or lost");
      return absl::OkStatus();
    }
    digests[open_->path] = open_->digest;
    return open_->file.Commit();
  }

  std::string Summary() const {
    return absl::StrCat(digests.size(), " files, ", BytesText(bytes_));
  }

  std::map<std::string, std::string> digests;
  std::vector<std::string> losses;

 private:
  struct Open {
    AtomicFile file;
    std::string path;
    std::string digest;
    Digester digester = {};
  };

  const Path folder_;
  std::optional<Open> open_;
  int64_t bytes_ = 0;
};

// Has `fill` write into a draft folder, and then moves the content up into `folder`, last of all
// the files that make it valid. The draft lies within `folder`, because that may be a mount point.
absl::Status FillWhole(const Path& folder, absl::FunctionRef<absl::Status(const Path&)> fill) {
  const SignalCatcher catcher;
  RETURN_IF_ERROR(MakePrivateFolder(folder));
  const Path draft = folder / "incomplete";
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
    // A draft that nobody has locked was left by a command that was killed.
    const bool is_leftover = entry.path() == draft && Exists(draft / "lock") && !IsClaimed(draft);
    if (entry.path().filename() != "lost+found" && !is_leftover)
      return BadInput(folder.string(), " is not empty; give a new folder");
  }
  Remove(draft);
  ASSIGN_OR_RETURN(const File claim, ClaimStateFolder(draft));
  const absl::Cleanup tidy = [&] { Remove(draft); };
  RETURN_IF_ERROR(fill(draft));
  for (const char* name : {"files", "shards", kDatabaseFile, kBackupFile}) {
    if (!Exists(draft / name)) continue;
    // A folder that was there before may be open to others.
    using std::filesystem::perms;
    std::error_code unsupported;
    permissions(draft / name, perms::group_all | perms::others_all,
                std::filesystem::perm_options::remove, unsupported);
    RETURN_IF_ERROR(Rename(draft / name, folder / name));
  }
  return SyncFolder(folder);
}

// Prints the summary. A lost file costs only one job or checkpoint, so the command keeps the rest
// and fails at the end.
absl::StatusOr<ExitCode> Conclude(const Arguments& arguments, const Receiver& receiver,
                                  const std::string& folder) {
  for (const std::string& loss : receiver.losses) std::cerr << "left out: " << loss << '\n';
  std::cerr << "wrote " << receiver.Summary() << " to " << folder << '\n';
  if (receiver.losses.empty()) return PrintNothing(arguments);
  return absl::DataLossError(absl::StrCat(folder, " can be used, but lacks the ",
                                          receiver.losses.size(), " files that are named above"));
}

absl::Status Finish(Receiver& receiver) {
  RETURN_IF_ERROR(receiver.End());
  if (receiver.digests.contains(kDatabaseFile)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(kDatabaseFile, " is missing or damaged"));
}

// Takes the messages of a backup into `draft`, and then fetches the files that they only list.
absl::Status ReceiveBackup(Connection& connection, const Path& draft,
                           std::optional<Receiver>& receiver) {
  const Hold hold(connection);
  std::vector<v1::BackupResponse> listed;
  receiver.emplace(draft);
  RETURN_IF_ERROR(connection.Backup(hold.id(), [&](const v1::BackupResponse& message) {
    if (message.path().empty()) return receiver->Append(message.chunk());
    if (message.path() == kDatabaseFile) {
      receiver.emplace(draft);
      listed.clear();
    }
    if (message.has_source()) {
      listed.push_back(message);
      return absl::OkStatus();
    }
    if (message.loss().empty()) return receiver->Begin(message.path(), message.digest());
    receiver->losses.push_back(message.loss());
    return receiver->End();
  }));
  for (const v1::BackupResponse& file : listed) {
    RETURN_IF_ERROR(receiver->Begin(file.path(), file.digest()));
    const absl::Status fetched = connection.Download(
        file.source(), [&](std::string_view bytes) { return receiver->Append(bytes); });
    // A lost or damaged file fails the check of its digest, and is reported there.
    if (!absl::IsDataLoss(fetched)) RETURN_IF_ERROR(fetched);
  }
  return Finish(*receiver);
}

struct BackupIndex {
  // The digest of each file, by its path.
  std::map<std::string, std::string> digests;
  // Why files were left out when the backup was taken.
  std::vector<std::string> losses;
};

absl::StatusOr<BackupIndex> ReadIndex(const Path& backup) {
  const Path path = backup / kBackupFile;
  if (!Exists(path))
    return BadInput(backup.string(), " has no ", kBackupFile, ", so it is no whole backup");
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 1 << 30));
  ASSIGN_OR_RETURN(Json index, Within(path.string(), ParseJsonObject(text)));
  if (index["format_version"] != kBackupFormatVersion) {
    return BadInput(path.string(), " has format version ", index["format_version"].dump(),
                    ", and this release reads version ", kBackupFormatVersion,
                    "; upgrade Lockstep");
  }
  const auto text_of = [](const Json& value) {
    return value.is_string() ? value.get<std::string>() : "";
  };
  BackupIndex read;
  for (const auto& [name, digest] : index["files"].items()) read.digests[name] = text_of(digest);
  for (const Json& loss : index["left_out"]) read.losses.push_back(text_of(loss));
  return read;
}

}  // namespace

absl::StatusOr<ExitCode> BackupCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::ClusterFacts facts, service->Cluster());
  std::optional<Receiver> receiver;
  RETURN_IF_ERROR(FillWhole(arguments.folder, [&](const Path& draft) {
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(ReceiveBackup(*service.connection, draft, receiver));
    const Json index = {{"format_version", kBackupFormatVersion},
                        {"release", facts.version()},
                        {"time", absl::FormatTime(start, absl::UTCTimeZone())},
                        {"files", receiver->digests},
                        {"left_out", receiver->losses}};
    return WriteFile(draft / kBackupFile, index.dump(1) + "\n");
  }));
  return Conclude(arguments, *receiver, arguments.folder);
}

absl::StatusOr<ExitCode> RestoreCommand(const Arguments& arguments) {
  const Path backup = arguments.folder;
  ASSIGN_OR_RETURN(const BackupIndex index, ReadIndex(backup));
  std::optional<Receiver> receiver;
  RETURN_IF_ERROR(FillWhole(arguments.target, [&](const Path& draft) {
    receiver.emplace(draft);
    receiver->losses = index.losses;
    for (const auto& [path, digest] : index.digests) {
      RETURN_IF_ERROR(CheckEntry(path));
      const absl::StatusOr<File> file = File::OpenToRead(backup / path);
      if (!file.ok()) {
        receiver->losses.emplace_back(file.status().message());
        continue;
      }
      RETURN_IF_ERROR(receiver->Begin(path, digest));
      // A file that cannot be read to its end fails the check of its digest, and is reported there.
      absl::Status written;
      file->StreamAll([&](std::string_view bytes) { return written = receiver->Append(bytes); })
          .IgnoreError();
      RETURN_IF_ERROR(written);
    }
    return Finish(*receiver);
  }));
  return Conclude(arguments, *receiver, arguments.target);
}

}  // namespace lockstep
