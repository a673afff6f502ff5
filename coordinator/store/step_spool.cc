#include "coordinator/store/step_spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/formats/blocks.h"

namespace lockstep {

void StepSpool::Put(std::string_view job, int run, const v1::Observation& observation,
                    int lead) const {
  constexpr int64_t kMostBytes = 1 << 30;
  constexpr size_t kDiskBlockBytes = 4096;
  if (folder_.empty()) return;
  const int64_t bytes =
      int64_t{lead} * static_cast<int64_t>(std::max(observation.ByteSizeLong(), kDiskBlockBytes));
  if (bytes > kMostBytes || bytes > FreeBytes(folder_.parent_path()) / 4) return;
  MakeFolder(folder_ / job).IgnoreError();
  const absl::StatusOr<File> file =
      File::Open(PathOf(job, run, observation.step()), O_WRONLY | O_CREAT | O_TRUNC);
  if (!file.ok()) return;
  file->WriteAt(0, WithChecksum(observation.SerializeAsString())).IgnoreError();
  // Linux would write a large spool to the disk in one burst, for which the database's next sync
  // would wait. A small one is erased before it ever gets there.
  constexpr int64_t kBurstBytes = 16 << 20;
  if (bytes > kBurstBytes) sync_file_range(file->descriptor(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

std::optional<v1::Observation> StepSpool::Get(std::string_view job, int run, int step) const {
  if (folder_.empty()) return std::nullopt;
  const std::string content = ReadFile(PathOf(job, run, step), 1 << 30).value_or("");
  const std::optional<std::string_view> bytes = WithoutChecksum(content);
  v1::Observation observation;
  if (!bytes || !observation.ParseFromString(*bytes)) return std::nullopt;
  return observation;
}

void StepSpool::Erase(std::string_view job, int run, int step) const {
  if (!folder_.empty()) unlink(PathOf(job, run, step).c_str());
}

std::vector<std::string> StepSpool::ListJobs() const {
  std::vector<std::string> jobs;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, absent))
    jobs.push_back(entry.path().filename());
  return jobs;
}

void StepSpool::EraseJob(std::string_view job) const {
  if (!folder_.empty()) Remove(folder_ / job);
}

Path StepSpool::PathOf(std::string_view job, int run, int step) const {
  return folder_ / job / absl::StrCat(run, ".", step);
}

}  // namespace lockstep
