#include "coordinator/verdict/script_steps.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "coordinator/verdict/differences.h"

namespace lockstep {
namespace {

using GradientKeys = std::vector<ObservationReader::Key>;

// Returns the distance from the twin that rounding explains in each gradient. A small tensor can
// have a small error by chance, so none counts as less than the median.
std::vector<double> RoundingLimits(const GradientKeys& keys, const ObservationReader& twin,
                                   const ObservationReader& fp32_twin) {
  constexpr double kMargin = 30;
  std::vector<double> limits;
  limits.reserve(keys.size());
  for (const ObservationReader::Key& key : keys)
    limits.push_back(kMargin * std::max(Distance(twin, fp32_twin, key), 0x1p-24));
  std::vector<double> sorted = limits;
  std::ranges::sort(sorted);
  for (double& limit : limits) limit = std::max(limit, sorted[(sorted.size() - 1) / 2]);
  return limits;
}

// Returns the distance that the kinks near the weights explain in a gradient. The smooth effects of
// two opposite nudges cancel, and only the jumps remain. So a model without kinks gets no excuse.
double KinkLimit(const ObservationReader::Key& key, const ObservationReader& twin,
                 std::span<const ObservationReader> nudged) {
  constexpr double kMargin = 3;
  const std::vector<double> middle = twin.Sketch(key);
  const std::vector<double> up = nudged[0].Sketch(key);
  const std::vector<double> down = nudged[1].Sketch(key);
  double squares = 0;
  for (size_t i = 0; i < std::min({middle.size(), up.size(), down.size()}); ++i)
    squares += std::pow(up[i] + down[i] - 2 * middle[i], 2);
  return squares == 0 ? 0 : kMargin * std::sqrt(squares) / ScaleOf(twin, key);
}

}  // namespace

ScriptStepResult JudgeScriptStep(int step, const ObservationReader& twin,
                                 const ObservationReader& fp32_twin,
                                 const ObservationReader& script,
                                 std::span<const ObservationReader> nudged) {
  GradientKeys keys = KeysOf(twin, script);
  std::erase_if(keys, [](const auto& key) { return key.first != v1::GRADIENT; });
  std::vector<double> limits = RoundingLimits(keys, twin, fp32_twin);
  const auto judge = [&] {
    ScriptStepResult result;
    for (size_t i = 0; i < keys.size(); ++i) {
      const double distance = Distance(twin, script, keys[i]);
      result.worst_distance = std::max(result.worst_distance, distance);
      result.tolerance = std::max(result.tolerance, limits[i]);
      if (!result.difference && !(distance <= limits[i]))
        result.difference = DifferenceAt(step, twin, script, keys[i]);
    }
    return result;
  };
  // A step that needs no excuse keeps its tighter limits.
  if (nudged.empty() || !judge().difference) return judge();
  for (size_t i = 0; i < keys.size(); ++i)
    limits[i] = std::max(limits[i], KinkLimit(keys[i], twin, nudged));
  return judge();
}

}  // namespace lockstep
