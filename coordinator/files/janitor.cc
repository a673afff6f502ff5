#include "coordinator/files/janitor.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/net/lease.h"
#include "common/status.h"
#include "coordinator/files/object_keys.h"

namespace lockstep {
namespace {

// The holder of the cluster's lock may make several writes in a row, and should wait for at most
// one of the janitor's steps.
void LetOthersUseDatabase() { absl::SleepFor(absl::Milliseconds(5)); }

}  // namespace

Janitor::Janitor(Stores& stores, FileStore& files)
    : stores_(stores),
      files_(files),
      sweeper_(absl::Seconds(1),
               [this] {
                 const absl::Status status = SweepBucket();
                 LOG_IF_EVERY_N_SEC(WARNING, !status.ok(), 60)
                     << "cannot remove objects yet: " << status.message();
               }),
      cleaner_(absl::Seconds(1), [this] {
        const absl::Status status = Clean();
        LOG_IF_EVERY_N_SEC(WARNING, !status.ok(), 60)
            << "cannot remove deleted jobs and files yet: " << status.message();
      }) {}

void Janitor::Start() {
  is_active_ = true;
  cleaner_.Wake();
  sweeper_.Wake();
}

void Janitor::Finish() {
  cleaner_.Await(absl::Seconds(3));
  is_active_ = false;
}

void Janitor::CatchUp() {
  cleaner_.Await(absl::Seconds(15));
  sweeper_.Await(absl::Seconds(5));
}

absl::Status Janitor::OpenAttempt(const std::string& id) {
  if (files_.objects() == nullptr) return files_.folders().MakeAttemptFolder(id);
  const absl::MutexLock lock(mutex_);
  open_attempts_.insert(id);
  return absl::OkStatus();
}

void Janitor::CloseAttempt(const std::string& id) {
  const Path closed = files_.folders().CloseAttemptFolder(id);
  {
    const absl::MutexLock lock(mutex_);
    open_attempts_.erase(id);
    closed_folders_.insert(closed);
  }
  cleaner_.Wake();
  QueueSweep(AttemptPrefix(id));
}

void Janitor::DiscardFolder(const std::string& folder) {
  if (IsBucketFolder(folder)) return QueueSweep(FolderPrefix(folder));
  const absl::MutexLock lock(mutex_);
  sealed_folders_.insert(folder);
  cleaner_.Wake();
}

absl::Status Janitor::DiscardInput(const std::string& name) {
  RETURN_IF_ERROR(files_.holds().UnlessHeld(name, [&] { files_.inputs().DropIfUnused(name); }));
  if (IsObjectName(name)) QueueSweep(InputPrefix(name));
  return absl::OkStatus();
}

void Janitor::DiscardDamagedInput(const StoredFile& file) {
  files_.inputs().Drop(file);
  if (!file.key.empty()) QueueSweep(file.key);
}

absl::Status Janitor::Discard(const UnusedFiles& unused) {
  for (const std::string& folder : unused.sealed_folders) DiscardFolder(folder);
  for (const std::string& name : unused.input_names) RETURN_IF_ERROR(DiscardInput(name));
  return EmptyTrash();
}

absl::Status Janitor::Clean() {
  if (!is_active_) return absl::OkStatus();
  // This comes first, as on a full disk it makes room for the rest.
  RETURN_IF_ERROR(EmptyTrash());
  for (; is_active_; LetOthersUseDatabase()) {
    ASSIGN_OR_RETURN(const UnusedFiles released, files_.holds().ReleaseSome());
    ASSIGN_OR_RETURN(const std::optional<UnusedFiles> purged, stores_.PurgeSome());
    RETURN_IF_ERROR(Discard(released));
    RETURN_IF_ERROR(Discard(purged.value_or(UnusedFiles())));
    if (!purged && released.input_names.empty() && released.sealed_folders.empty()) break;
  }
  RETURN_IF_ERROR(DropTokensAndSpools());
  for (bool has_more = true; has_more && is_active_; LetOthersUseDatabase()) {
    ASSIGN_OR_RETURN(has_more, stores_.database().ShrinkSome());
    RETURN_IF_ERROR(EmptyTrash());
  }
  return absl::OkStatus();
}

absl::Status Janitor::EmptyTrash() {
  mutex_.lock();
  const std::set<Path> closed = std::exchange(closed_folders_, {});
  const std::set<std::string> sealed = std::exchange(sealed_folders_, {});
  mutex_.unlock();
  for (const Path& path : closed) Remove(path);
  // A folder that is held comes back when its hold ends.
  for (const std::string& folder : sealed) {
    ASSIGN_OR_RETURN(const bool is_needed, IsFolderNeeded(folder));
    if (!is_needed) Remove(files_.folders().Locate(folder));
  }
  return absl::OkStatus();
}

// A job that failed or was cancelled keeps both, as it may be resumed.
absl::Status Janitor::DropTokensAndSpools() {
  const StepSpool& spool = stores_.steps().spool();
  for (const std::string& job : spool.ListJobs()) {
    const absl::StatusOr<v1::State> state = stores_.jobs().StateOf(job);
    if (state.ok() ? *state == v1::SUCCEEDED : absl::IsNotFound(state.status()))
      spool.EraseJob(job);
  }
  ASSIGN_OR_RETURN(auto folders, stores_.checkpoints().DropTokensOfSucceededJobs());
  return Discard({{}, std::move(folders)});
}

absl::StatusOr<bool> Janitor::IsFolderNeeded(const std::string& folder) {
  ASSIGN_OR_RETURN(bool is_needed, stores_.checkpoints().IsFolderInUse(folder));
  if (is_needed) return true;
  is_needed = true;
  RETURN_IF_ERROR(files_.holds().UnlessHeld(folder, [&] { is_needed = false; }));
  if (is_needed) return true;
  // Between the two questions, a fork may have come to use the folder and ended its hold.
  return stores_.checkpoints().IsFolderInUse(folder);
}

void Janitor::QueueSweep(const std::string& prefix) {
  if (files_.objects() == nullptr) return;
  const absl::MutexLock lock(mutex_);
  prefixes_.insert(prefix);
  sweeper_.Wake();
}

absl::Status Janitor::SweepBucket() {
  if (files_.objects() == nullptr || !is_active_) return absl::OkStatus();
  mutex_.lock();
  std::set<std::string> prefixes = std::exchange(prefixes_, {});
  mutex_.unlock();
  // The full sweep finds what a restart has made the janitor forget.
  if (SteadyNow() >= next_full_sweep_) {
    prefixes.insert("");
    next_full_sweep_ =
        SteadyNow() + std::clamp(files_.inputs().grace(), absl::Seconds(1), absl::Hours(1));
  }
  absl::Status status;
  while (!prefixes.empty() && is_active_ && (status = Sweep(*prefixes.rbegin())).ok())
    prefixes.erase(std::prev(prefixes.end()));
  const absl::MutexLock lock(mutex_);
  prefixes_.merge(prefixes);
  return status;
}

absl::Status Janitor::Sweep(const std::string& prefix) {
  const Bucket& bucket = files_.objects()->bucket();
  // Uploads come first, or one could still become an object after the listing.
  ASSIGN_OR_RETURN(const std::vector<Bucket::Upload> uploads, bucket.ListUploads(prefix));
  for (const Bucket::Upload& upload : uploads) {
    const bool is_abandoned = ParseShardKey(prefix).has_value() || !IsInProgress(upload.key);
    if (is_abandoned && is_active_) RETURN_IF_ERROR(bucket.AbortUpload(upload));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, bucket.List(prefix));
  for (const std::string& key : keys) {
    if (!is_active_ || (prefix.empty() && IsInProgress(key))) continue;
    ASSIGN_OR_RETURN(const bool is_needed, IsObjectNeeded(key));
    if (!is_needed) RETURN_IF_ERROR(bucket.Delete(key));
  }
  return absl::OkStatus();
}

bool Janitor::IsInProgress(const std::string& key) {
  const std::optional<ShardKey> shard = ParseShardKey(key);
  if (!shard) return absl::Now() < StartOfUpload(key) + files_.inputs().grace();
  const absl::MutexLock lock(mutex_);
  return open_attempts_.contains(shard->attempt_id);
}

// An object that Lockstep would not have written is left alone.
absl::StatusOr<bool> Janitor::IsObjectNeeded(const std::string& key) {
  if (const std::optional<ShardKey> shard = ParseShardKey(key))
    return IsFolderNeeded(shard->folder);
  const std::optional<std::string> name = ParseInputKey(key);
  if (!name) return true;
  return files_.inputs().NeedsObject(*name, key);
}

}  // namespace lockstep
