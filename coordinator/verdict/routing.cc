#include "coordinator/verdict/routing.h"

#include "absl/strings/str_cat.h"
#include "common/spec/sketched_steps.h"
#include "common/status.h"
#include "coordinator/verdict/explain.h"

namespace lockstep {
namespace {

// Returns the first layer that the runs route differently in a step, or "".
absl::StatusOr<std::string> FirstRoutedOtherwise(ObservationReader& reference,
                                                 ObservationReader& candidate, int step) {
  RETURN_IF_ERROR(reference.Seek(step));
  RETURN_IF_ERROR(candidate.Seek(step));
  for (int i = 0; i < std::min(reference.routings().size(), candidate.routings().size()); ++i) {
    if (reference.routings()[i].fingerprint() != candidate.routings()[i].fingerprint())
      return reference.routings()[i].module();
  }
  return "";
}

}  // namespace

absl::Status ExplainByRouting(ObservationReader reference, ObservationReader candidate,
                              v1::Difference& difference) {
  if (difference.phase() < v1::LOSS) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string layer,
                   FirstRoutedOtherwise(reference, candidate, difference.step()));
  if (layer.empty()) return absl::OkStatus();
  // A fault that lies before the block of the experts and their router only spreads to the routing.
  const std::string block = layer.substr(0, layer.rfind('.'));
  const std::string& module = difference.operator_().module();
  const bool begins_there =
      !difference.has_operator_() || module == block || module.starts_with(block + ".");
  AddExplanation(
      difference,
      absl::StrCat("The routing differs", begins_there ? "" : " too, as a result",
                   ": some tokens choose other experts in ", layer, "."),
      begins_there ? v1::Difference::DIFFERENT_ROUTING : v1::Difference::PATTERN_UNSPECIFIED);
  return absl::OkStatus();
}

absl::StatusOr<std::string> RoutingNote(ObservationReader reference, ObservationReader candidate,
                                        int steps) {
  for (int step = 1; step <= steps; ++step) {
    if (!IsSketched(step, steps)) continue;
    ASSIGN_OR_RETURN(const std::string layer, FirstRoutedOtherwise(reference, candidate, step));
    if (step == 1 && reference.routings().empty()) break;
    if (layer.empty()) continue;
    return absl::StrCat(
        " In the job's own precision the routing differs by step ", step, ", in ", layer,
        ". Rounding can flip a near tie between two experts, and the runs then part faster.");
  }
  return "";
}

}  // namespace lockstep
