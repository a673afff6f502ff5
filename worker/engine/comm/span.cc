#include "worker/engine/comm/span.h"

#include <ATen/record_function.h>

#include <chrono>
#include <utility>

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

struct Ledger {
  // Returns the one before.
  Effort SwitchTo(Effort next) {
    const Clock::time_point now = Clock::now();
    seconds[current] += std::chrono::duration<double>(now - std::exchange(since, now)).count();
    return std::exchange(current, next);
  }

  Effort current = kCompute;
  Clock::time_point since = Clock::now();
  std::array<double, 4> seconds = {};
};

thread_local Ledger ledger;

}  // namespace

Span::Span(Effort effort, std::string_view name) : outer_(ledger.SwitchTo(effort)) {
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    record_ = std::make_unique<at::RecordFunction>(*std::move(callbacks));
    record_->before(name);
  }
}

Span::~Span() { ledger.SwitchTo(outer_); }

std::array<double, 4> TakeEfforts() {
  ledger.SwitchTo(ledger.current);
  return std::exchange(ledger.seconds, {});
}

}  // namespace lockstep
