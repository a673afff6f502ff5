#include "worker/engine/observe/profiler.h"

#include "absl/time/clock.h"
#include "common/proto_time.h"
#include "common/text.h"

namespace lockstep {
namespace {

constexpr int kMostSpans = 300'000;

// LibTorch's callbacks carry no state, and it also calls them on the threads of its collectives,
// where this is null.
thread_local Profiler* of_this_thread = nullptr;

struct OpenSpan final : at::ObserverContext {
  explicit OpenSpan(int index) : index(index) {}
  int index;
};

}  // namespace

Profiler::Profiler(int rank)
    : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(Begin, End))) {
  timeline_.set_rank(rank);
  *timeline_.mutable_origin() = ToProto(absl::Now());
  of_this_thread = this;
}

Profiler::~Profiler() {
  of_this_thread = nullptr;
  at::removeCallback(callback_);
}

int64_t Profiler::Now() const {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - origin_).count();
}

std::unique_ptr<at::ObserverContext> Profiler::Begin(const at::RecordFunction& function) {
  Profiler* self = of_this_thread;
  if (self == nullptr || function.isAsync()) return nullptr;
  v1::Timeline& timeline = self->timeline_;
  timeline.set_is_cut_short(timeline.starts_size() == kMostSpans);
  if (timeline.is_cut_short()) return nullptr;
  const auto [name, is_new] = self->names_.try_emplace(function.name(), timeline.names_size());
  if (is_new) timeline.add_names(ValidUtf8(name->first));
  timeline.add_name_indexes(name->second);
  timeline.add_durations(0);
  timeline.add_starts(self->Now());
  return std::make_unique<OpenSpan>(timeline.starts_size() - 1);
}

void Profiler::End(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
  Profiler* self = of_this_thread;
  if (self == nullptr || context == nullptr) return;
  const int index = static_cast<OpenSpan*>(context)->index;
  self->timeline_.set_durations(index, self->Now() - self->timeline_.starts(index));
}

}  // namespace lockstep
