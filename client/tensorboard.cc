#include "client/tensorboard.h"

#include <bit>
#include <cstdint>

#include "absl/crc/crc32c.h"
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
  const auto add = [&](const char* tag, bool is_there, double number) {
    if (!is_there) return;
    tensorboard::Summary::Value& value = *summary.add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  };
  add("loss", row.has_loss(), row.loss());
  add("grad_norm", row.has_grad_norm(), row.grad_norm());
  add("lr", row.has_lr(), row.lr());
  add("val_loss", row.has_val_loss(), row.val_loss());
  add("loss_scale", row.has_loss_scale(), row.loss_scale());
  add("step_seconds", true, row.step_seconds());
  add("tokens_per_second", row.tokens() > 0,
      static_cast<double>(row.tokens()) / row.step_seconds());
  return summary;
}

}  // namespace

absl::Status WriteTensorBoard(const v1::Job& job, const v1::Run& run,
                              const v1::ListMetricsResponse& metrics, const Path& root) {
  tensorboard::Event event;
  event.set_wall_time(static_cast<double>(job.create_time().seconds()));
  event.set_file_version("brain.Event:2");
  std::string bytes = Record(event);
  for (const v1::StepMetrics& row : metrics.metrics()) {
    event.set_wall_time(event.wall_time() + row.step_seconds());
    event.set_step(row.step());
    *event.mutable_summary() = Scalars(row);
    bytes += Record(event);
  }
  const Path folder = root / job.id() / run.name();
  RETURN_IF_ERROR(MakeFolder(folder));
  return WriteFile(
      folder / absl::StrCat("events.out.tfevents.", job.create_time().seconds(), ".lockstep"),
      bytes);
}

}  // namespace lockstep
