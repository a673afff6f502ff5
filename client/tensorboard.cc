#include "client/tensorboard.h"

#include <fcntl.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <vector>

#include "absl/crc/crc32c.h"
#include "common/spec/expert_loads.h"
#include "common/status.h"
#include "third_party/tensorboard_event.pb.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

std::string BytesOf(auto number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string WithChecksum(const std::string& bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  return bytes + BytesOf(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask);
}

// Frames an event as a record of a TFRecord file.
std::string Record(const tensorboard::Event& event) {
  return WithChecksum(BytesOf(uint64_t{event.ByteSizeLong()})) +
         WithChecksum(event.SerializeAsString());
}

tensorboard::Summary Scalars(const v1::StepMetrics& row) {
  tensorboard::Summary summary;
  const auto add = [&](const std::string& tag, bool is_there, double number) {
    if (!is_there) return;
    tensorboard::Summary::Value& value = *summary.add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  };
  add("loss", row.has_loss(), row.loss());
  add("grad_norm", row.has_grad_norm(), row.grad_norm());
  add("lr", row.has_lr(), row.lr());
  add("val_loss", row.has_val_loss(), row.val_loss());
  add("val_accuracy", row.has_val_accuracy(), row.val_accuracy());
  add("targets", row.has_targets(), row.targets());
  add("expert_imbalance", row.has_expert_imbalance(), row.expert_imbalance());
  for (const v1::ExpertLoads& layer : row.expert_loads()) {
    if (!layer.tokens().empty())
      add("expert_imbalance/" + layer.module(), true, Imbalance(layer.tokens()));
  }
  add("loss_scale", row.has_loss_scale(), row.loss_scale());
  add("step_seconds", true, row.step_seconds());
  add("tokens_per_second", row.tokens() > 0,
      static_cast<double>(row.tokens()) / row.step_seconds());
  return summary;
}

// What an event file holds.
struct EventLog {
  // The size of its whole records, which an interrupted write may have followed with part of one.
  size_t bytes = 0;
  // The records of the steps that no restart has discarded, each with its step.
  std::vector<std::pair<int64_t, std::string_view>> steps;
};

EventLog ReadEventLog(std::string_view content) {
  constexpr size_t kHeaderBytes = 12;
  constexpr size_t kFrameBytes = 16;
  EventLog log;
  for (tensorboard::Event event; content.size() >= kFrameBytes;) {
    uint64_t size = 0;
    std::memcpy(&size, content.data(), sizeof(size));
    if (size > content.size() - kFrameBytes) break;
    const std::string_view record = content.substr(0, size + kFrameBytes);
    if (!event.ParseFromString(record.substr(kHeaderBytes, size)) || Record(event) != record) break;
    while (event.has_session_log() && !log.steps.empty() && log.steps.back().first >= event.step())
      log.steps.pop_back();
    if (event.has_summary()) log.steps.emplace_back(event.step(), record);
    log.bytes += record.size();
    content.remove_prefix(record.size());
  }
  return log;
}

// Returns the records that make TensorBoard discard `step` and all later ones.
std::string RestartRecords(int64_t step) {
  tensorboard::Event event;
  event.set_step(step);
  event.mutable_session_log()->set_status(tensorboard::SessionLog::START);
  // TensorBoard takes the first such event that it reads for the run's start, and ignores it.
  return Record(event) + Record(event);
}

// Returns the records that `log` lacks. A run that went back to a checkpoint has replaced some
// steps, so those are discarded and written again.
std::string MissingRecords(const EventLog& log, const v1::Job& job,
                           const v1::ListMetricsResponse& metrics) {
  tensorboard::Event event;
  event.set_wall_time(static_cast<double>(job.create_time().seconds()));
  event.set_file_version("brain.Event:2");
  const std::string head = log.bytes == 0 ? Record(event) : "";
  size_t kept = 0;
  std::string added;
  for (const v1::StepMetrics& row : metrics.metrics()) {
    event.set_wall_time(event.wall_time() + row.step_seconds());
    event.set_step(row.step());
    *event.mutable_summary() = Scalars(row);
    const std::string record = Record(event);
    if (added.empty() && kept < log.steps.size() && log.steps[kept].second == record) {
      ++kept;
    } else {
      added += record;
    }
  }
  return head + (kept < log.steps.size() ? RestartRecords(log.steps[kept].first) : "") + added;
}

}  // namespace

absl::Status WriteTensorBoard(const v1::Job& job, const v1::Run& run,
                              const v1::ListMetricsResponse& metrics, const Path& root) {
  const Path folder = root / job.id() / run.name();
  const Path path =
      folder / absl::StrCat("events.out.tfevents.", job.create_time().seconds(), ".lockstep");
  RETURN_IF_ERROR(MakeFolder(folder));
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDWR | O_CREAT));
  RETURN_IF_ERROR(file.WaitForLock(File::Lock::kExclusive));
  ASSIGN_OR_RETURN(const std::string content, file.ReadAll(INT64_MAX));
  const EventLog log = ReadEventLog(content);
  const auto end = static_cast<int64_t>(log.bytes);
  if (ftruncate(file.descriptor(), end) != 0)
    return absl::ErrnoToStatus(errno, "cannot write " + path.string());
  return file.WriteAt(end, MissingRecords(log, job, metrics));
}

}  // namespace lockstep
