#include "coordinator/verdict/differences.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "common/spec/sketched_steps.h"
#include "common/status.h"

namespace lockstep {
namespace {

using Key = ObservationReader::Key;

absl::Status SeekAll(int step, std::initializer_list<ObservationReader*> runs) {
  for (ObservationReader* run : runs) RETURN_IF_ERROR(run->Seek(step));
  return absl::OkStatus();
}

// Whether a tensor is compared with the script. A trace has no batch, loss or buffer, and need not
// have the optimizer's state, but a gradient that it lacks is a difference.
bool IsRecorded(const ObservationReader& script, const Key& key) {
  return key.first == v1::GRADIENT ? script.Has(key.first) : script.Has(key);
}

// Returns the distance up to which a twin's step may owe its difference to rounding.
double ToleranceBy(const ObservationReader& reference, const ObservationReader& nudged) {
  constexpr double kMargin = 1e3;
  double tolerance = kTwinTolerance;
  for (const Key& key : reference.keys())
    tolerance = std::max(tolerance, kMargin * Distance(reference, nudged, key));
  return tolerance;
}

// Returns the largest distance in a step, or else the first tensor that is beyond `tolerance`.
std::variant<double, Key> WorstWithin(double tolerance, const ObservationReader& reference,
                                      const ObservationReader& candidate, bool is_recorded) {
  double worst = 0;
  for (const Key& key : KeysOf(reference, candidate)) {
    if (is_recorded && !IsRecorded(candidate, key)) continue;
    const double distance = Distance(reference, candidate, key);
    if (!(distance <= tolerance)) return key;
    worst = std::max(worst, distance);
  }
  return worst;
}

}  // namespace

v1::Difference DifferenceAt(int step, const ObservationReader& reference,
                            const ObservationReader& candidate, const Key& key) {
  v1::Difference difference;
  difference.set_step(step);
  difference.set_phase(key.first);
  difference.set_tensor(key.second);
  if (candidate.Has(key) && reference.Norm(key) > 0)
    difference.set_ratio(candidate.Norm(key) / reference.Norm(key));
  const bool is_number = key.first == v1::LOSS || key.first == v1::NORM;
  if (is_number || !(reference.Sketch(key).empty() && candidate.Sketch(key).empty()))
    difference.set_distance(Distance(reference, candidate, key));
  return difference;
}

absl::StatusOr<std::optional<v1::Difference>> DifferenceInStep(int step,
                                                               ObservationReader reference,
                                                               ObservationReader candidate,
                                                               std::optional<v1::Phase> only) {
  RETURN_IF_ERROR(SeekAll(step, {&reference, &candidate}));
  const bool has_digest = reference.is_digest() || candidate.is_digest();
  if (has_digest) {
    RETURN_IF_ERROR(reference.ReduceToDigest());
    RETURN_IF_ERROR(candidate.ReduceToDigest());
  }
  for (const Key& key : KeysOf(reference, candidate)) {
    if (key.first != only.value_or(key.first) || HaveEqualBits(reference, candidate, key)) continue;
    v1::Difference difference = DifferenceAt(step, reference, candidate, key);
    if (has_digest) difference.clear_distance();
    return difference;
  }
  return std::nullopt;
}

absl::StatusOr<Agreement> CompareTwins(ObservationReader reference, ObservationReader candidate,
                                       bool is_recorded, std::optional<ObservationReader> nudged) {
  double tolerance = kTwinTolerance;
  Agreement agreement;
  agreement.twin.set_steps(0);
  agreement.twin.set_worst_distance(0);
  for (int step = 0; step <= kTwinSteps; ++step) {
    RETURN_IF_ERROR(SeekAll(step, {&reference, &candidate}));
    if (reference.ended() || candidate.ended()) break;
    if (nudged) {
      RETURN_IF_ERROR(nudged->Seek(step));
      tolerance = std::max(tolerance, ToleranceBy(reference, *nudged));
    }
    const auto result = WorstWithin(tolerance, reference, candidate, is_recorded);
    if (const Key* key = std::get_if<Key>(&result)) {
      agreement.difference = DifferenceAt(step, reference, candidate, *key);
      return agreement;
    }
    const double worst = std::get<double>(result);
    agreement.is_chaotic = worst > kTwinTolerance;
    if (agreement.is_chaotic) break;
    agreement.twin.set_steps(step);
    agreement.twin.set_worst_distance(std::max(worst, agreement.twin.worst_distance()));
  }
  return agreement;
}

absl::StatusOr<Agreement> CompareSingleSteps(Agreement agreement, std::span<const int> steps,
                                             ObservationReader reference,
                                             ObservationReader candidate,
                                             std::optional<ObservationReader> nudged) {
  constexpr double kLoosestTolerance = 1e-4;
  for (const int step : steps) {
    RETURN_IF_ERROR(SeekAll(step, {&reference, &candidate}));
    if (nudged) RETURN_IF_ERROR(nudged->Seek(step));
    if (reference.ended() || candidate.ended())
      return absl::DataLossError(absl::StrCat("a twin's observation of step ", step, " is lost"));
    const double tolerance = nudged ? ToleranceBy(reference, *nudged) : kTwinTolerance;
    const auto result = WorstWithin(tolerance, reference, candidate, /*is_recorded=*/false);
    if (const Key* key = std::get_if<Key>(&result)) {
      agreement.difference = DifferenceAt(step, reference, candidate, *key);
      return agreement;
    }
    const double worst = std::get<double>(result);
    if (worst > kTwinTolerance) {
      if (tolerance > kLoosestTolerance) continue;
      agreement.tolerance = std::max(agreement.tolerance, tolerance);
    }
    agreement.twin.add_single_steps(step);
    agreement.twin.set_worst_distance(std::max(worst, agreement.twin.worst_distance()));
  }
  return agreement;
}

absl::StatusOr<std::optional<v1::Difference>> FirstGrossDifference(ObservationReader twin,
                                                                   ObservationReader reference,
                                                                   ObservationReader script,
                                                                   double floor) {
  constexpr double kMargin = 30;
  // Rounding can put the script on the other side of a kink, such as ReLU's, after which correct
  // runs part quickly. So only the first steps are judged.
  constexpr int kSteps = 3;
  double drift = 0;
  for (int step = 1; step <= kSteps; ++step) {
    RETURN_IF_ERROR(SeekAll(step, {&twin, &reference, &script}));
    if (twin.ended() || script.ended() || !reference.Has(v1::GRADIENT)) break;
    std::vector<Key> keys = KeysOf(twin, script);
    std::erase_if(keys, [](const Key& key) { return key.first != v1::GRADIENT; });
    for (const Key& key : keys) drift = std::max(drift, Distance(twin, reference, key));
    for (const Key& key : keys) {
      if (Distance(twin, script, key) > std::max(floor, kMargin * drift))
        return DifferenceAt(step, twin, script, key);
    }
    // The script's own rounding error may grow in the next step too.
    for (const Key& key : keys) drift = std::max(drift, Distance(twin, script, key));
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<v1::Difference>> FirstSuddenDifference(ObservationReader reference,
                                                                    ObservationReader script,
                                                                    int judged) {
  constexpr double kClose = 1e-4, kGross = 0.05;
  double before = INFINITY;
  for (int step = judged; step <= kTwinSteps; ++step) {
    RETURN_IF_ERROR(SeekAll(step, {&reference, &script}));
    if (reference.ended() || script.ended()) break;
    double worst = 0;
    for (const Key& key : KeysOf(reference, script)) {
      if (key.first != v1::GRADIENT) continue;
      const double distance = Distance(reference, script, key);
      if (before < kClose && distance > kGross) return DifferenceAt(step, reference, script, key);
      worst = std::max(worst, distance);
    }
    before = worst;
  }
  return std::nullopt;
}

std::optional<v1::Difference> ScaledOrMissingGradient(const ObservationReader& reference,
                                                      const ObservationReader& script) {
  const bool is_scaled =
      std::abs(std::log(ConstantRatio(reference, script, 0.1).value_or(1))) > 0.3;
  for (const Key& key : reference.keys()) {
    if (key.first != v1::GRADIENT || reference.Norm(key) < 1e-3 * reference.Norm(v1::GRADIENT))
      continue;
    if (is_scaled || !script.Has(key)) return DifferenceAt(1, reference, script, key);
  }
  return std::nullopt;
}

std::optional<double> ConstantRatio(const ObservationReader& reference,
                                    const ObservationReader& candidate, double spread) {
  const double ratio = candidate.Norm(v1::GRADIENT) / reference.Norm(v1::GRADIENT);
  if (!std::isfinite(ratio) || ratio == 0 || std::abs(std::log(ratio)) < 2 * spread)
    return std::nullopt;
  int tensors = 0;
  for (const Key& key : reference.keys()) {
    if (key.first != v1::GRADIENT || reference.Norm(key) < 1e-3 * reference.Norm(v1::GRADIENT))
      continue;
    if (std::abs(candidate.Norm(key) / reference.Norm(key) / ratio - 1) > spread)
      return std::nullopt;
    ++tensors;
  }
  return tensors > 1 ? std::optional(ratio) : std::nullopt;
}

absl::StatusOr<v1::Distances> MeasureDistances(ObservationReader reference,
                                               ObservationReader candidate, int steps) {
  v1::Distances table;
  table.set_are_lower_bounds(true);
  std::map<Key, int> rows;
  for (int step = 1; step <= steps; ++step) {
    if (!IsSketched(step, steps)) continue;
    RETURN_IF_ERROR(SeekAll(step, {&reference, &candidate}));
    if (reference.ended() || candidate.ended()) break;
    // Before a resume changed the number of steps, other steps were kept.
    if (reference.is_digest() || candidate.is_digest()) continue;
    table.add_steps(step);
    for (v1::Distances::Row& row : *table.mutable_rows()) row.add_distances(-1);
    for (const Key& key : KeysOf(reference, candidate)) {
      if (key.first != v1::GRADIENT && key.first != v1::PARAMETER) continue;
      if (rows.try_emplace(key, table.rows_size()).second) {
        v1::Distances::Row& row = *table.add_rows();
        row.set_phase(key.first);
        row.set_tensor(key.second);
        row.mutable_distances()->Resize(table.steps_size(), -1);
      }
      if (!reference.Sketch(key).empty() && !candidate.Sketch(key).empty())
        table.set_are_lower_bounds(false);
      const double least = HaveEqualBits(reference, candidate, key) ? 0 : 1e-18;
      table.mutable_rows(rows[key])->set_distances(
          table.steps_size() - 1,
          static_cast<float>(std::clamp(Distance(reference, candidate, key), least, 1e30)));
    }
  }
  return table;
}

}  // namespace lockstep
