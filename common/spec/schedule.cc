#include "common/spec/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/elementary.h"
#include "common/errors.h"
#include "common/spec/ranges.h"

namespace lockstep {
namespace {

using Schedule = v1::Optimizer::Schedule;

bool Decays(const Schedule& schedule) {
  return schedule.decay() == Schedule::LINEAR || schedule.decay() == Schedule::COSINE;
}

}  // namespace

absl::Status CheckSchedule(const Schedule& schedule, int steps) {
  Errors errors;
  const bool has_sound_warmup = errors.Check(
      CheckRange("optimizer.schedule.warmup_steps", schedule.warmup_steps(), 0, kMaxSteps));
  if (!Decays(schedule)) {
    if (schedule.has_min_lr_ratio() || schedule.has_total_steps() || schedule.has_decay_steps()) {
      errors.Add("optimizer.schedule: decay_steps, min_lr_ratio and total_steps have no effect ",
                 "without a decay; give `decay: linear` or `decay: cosine`");
    }
    return errors.status();
  }
  errors.Check(CheckBetween("optimizer.schedule.min_lr_ratio", schedule.min_lr_ratio(), 0, 1));
  if (schedule.has_total_steps()) {
    errors.Check(CheckRange("optimizer.schedule.total_steps", schedule.total_steps(),
                            has_sound_warmup ? schedule.warmup_steps() + 1 : 1, kMaxSteps));
  }
  if (!schedule.has_decay_steps()) return errors.status();
  errors.Check(CheckRange("optimizer.schedule.decay_steps", schedule.decay_steps(), 1, kMaxSteps));
  const int total = schedule.has_total_steps() ? schedule.total_steps() : steps;
  if (errors.status().ok() && total > 0 &&
      schedule.decay_steps() > total - schedule.warmup_steps()) {
    errors.Add("optimizer.schedule: ", schedule.warmup_steps(), " warmup_steps and ",
               schedule.decay_steps(), " decay_steps do not fit into ", total,
               " steps; lower them, or train for longer");
  }
  return errors.status();
}

double LearningRate(const v1::Optimizer& optimizer, int64_t step, int64_t steps) {
  const double peak = optimizer.has_adamw() ? optimizer.adamw().lr() : optimizer.sgd().lr();
  const Schedule& schedule = optimizer.schedule();
  const auto done = static_cast<double>(step - 1);
  const double warmup = schedule.warmup_steps();
  if (done < warmup) return peak * (done / warmup);
  if (!Decays(schedule)) return peak;
  const double total =
      schedule.has_total_steps() ? schedule.total_steps() : static_cast<double>(steps);
  const double start = schedule.has_decay_steps() ? total - schedule.decay_steps() : warmup;
  // The formula below may miss the peak by a rounding, and a fork that cools down must find the
  // rates that its parent used.
  if (schedule.has_decay_steps() && done <= start) return peak;
  const double progress = std::min(1.0, (done - start) / std::max(1.0, total - start));
  const double share = schedule.decay() == Schedule::LINEAR
                           ? 1 - progress
                           : 0.5 * (1 + Cos(std::numbers::pi * progress));
  return peak * (share * (1 - schedule.min_lr_ratio()) + schedule.min_lr_ratio());
}

}  // namespace lockstep
