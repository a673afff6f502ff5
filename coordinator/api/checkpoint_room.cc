#include "coordinator/api/checkpoint_room.h"

#include <algorithm>

#include "common/spec/run_spec.h"
#include "common/status.h"
#include "common/transfer/signed_urls.h"
#include "display/units.h"

namespace lockstep {
namespace {

// A run has one checkpoint more than it keeps while it writes a new one. Its best comes on top.
int64_t MostCheckpointsAtOnce(const v1::JobSpec& run) {
  const int every = run.checkpoint().every();
  const int64_t most = int64_t{CheckpointsToKeep(run)} + 1;
  if (run.checkpoint().keep_best()) return most + 1;
  return every > 0 && run.steps() > 0 ? std::min<int64_t>(most, (run.steps() - 1) / every + 1)
                                      : most;
}

// Ranks write their shards on their workers first, unless all share a folder.
void WarnOfWorkersDisks(int64_t bytes, Components& components, std::vector<std::string>& warnings) {
  const std::vector<v1::Worker> workers = components.cluster->admin_requests().ListWorkers();
  if (workers.empty() || !std::ranges::all_of(workers, &v1::Worker::has_free_disk_bytes)) return;
  int64_t free = 0;
  for (const v1::Worker& worker : workers) free += worker.free_disk_bytes();
  if (bytes <= free) return;
  warnings.push_back(absl::StrCat("a checkpoint of ", BytesText(bytes), " passes through the ",
                                  "workers' state folders, which have ", BytesText(free),
                                  " free in all; make room there before the first save"));
}

}  // namespace

absl::StatusOr<std::vector<std::string>> CheckRoomForCheckpoints(const v1::Job& job,
                                                                 std::span<const int64_t> bytes,
                                                                 Components& components) {
  // This is far above any real size, and keeps the sums from overflowing.
  constexpr double kMostBytes = 1e18;
  double largest = 0;
  double least = 0;
  double most = 0;
  for (int run = 0; run < std::min<int64_t>(job.runs_size(), std::ssize(bytes)); ++run) {
    const double size = std::clamp(static_cast<double>(bytes[run]), 0.0, kMostBytes);
    largest = std::max(largest, size);
    least += size;
    most += size * static_cast<double>(MostCheckpointsAtOnce(job.runs(run).spec()));
  }
  const auto text = [&](double size) {
    return BytesText(static_cast<int64_t>(std::min(size, kMostBytes)));
  };

  std::vector<std::string> warnings;
  const FileStore& files = components.files;
  if (!files.folders().is_shared())
    WarnOfWorkersDisks(static_cast<int64_t>(largest), components, warnings);
  if (files.objects() != nullptr) {
    const absl::Status writable = files.objects()->CheckWritable();
    if (!IsStoreOutage(writable))
      RETURN_IF_ERROR(Within("no checkpoint can be stored in " + components.storage, writable));
    if (!writable.ok())
      warnings.push_back(absl::StrCat("the job will wait, as ", writable.message()));
    return warnings;
  }

  const auto free = static_cast<double>(FreeBytes(files.folders().root()));
  const std::string room = absl::StrCat(", and the coordinator's disk for them has ", text(free),
                                        " free; make room, or start the coordinator with ",
                                        "--checkpoint-dir or --storage");
  if (least > free)
    return absl::ResourceExhaustedError("the job's checkpoints need at least " + text(least) +
                                        room);
  if (most > free)
    warnings.push_back("with checkpoint.keep as it is, the job's checkpoints grow to " +
                       text(most) + room);
  return warnings;
}

}  // namespace lockstep
