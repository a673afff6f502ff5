#include "worker/engine/models/weights.h"

#include <ATen/ops/allclose.h>

#include "common/status.h"
#include "worker/engine/models/weight_names.h"

namespace lockstep {
namespace {

absl::StatusOr<bool> HaveEqualValues(const SavedTensor& one, const SavedTensor& other) {
  constexpr int64_t kElementsPerComparison = 1 << 18;
  if (one.stored.shape != other.stored.shape) return false;
  for (int64_t first = 0; first < one.stored.elements(); first += kElementsPerComparison) {
    const int64_t count = std::min(kElementsPerComparison, one.stored.elements() - first);
    ASSIGN_OR_RETURN(const at::Tensor ones, one.read(first, count));
    ASSIGN_OR_RETURN(const at::Tensor others, other.read(first, count));
    if (ones.scalar_type() == others.scalar_type() && ones.equal(others)) continue;
    if (!at::allclose(ones.to(at::kDouble), others.to(at::kDouble), /*rtol=*/0, /*atol=*/0,
                      /*equal_nan=*/true))
      return false;
  }
  return true;
}

absl::Status CheckFit(const std::string& name, const StoredTensor& stored, const State& state) {
  if (stored.shape != state.shape) {
    return BadInput(name, " has the shape ", ShapeText(stored.shape), ", but the model's is ",
                    ShapeText(state.shape));
  }
  ASSIGN_OR_RETURN(const at::ScalarType type, Within(name, ScalarTypeOf(stored.dtype)));
  if (c10::isFloatingType(type) != c10::isFloatingType(state.dtype)) {
    return BadInput(name, " has the dtype ", stored.dtype, ", but the model's is ",
                    c10::toString(state.dtype));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<std::string>> FindBrokenTie(const Weights& weights,
                                                         const Model& model) {
  const WeightNames names = MatchNames(weights, model, /*all_buffers=*/false);
  for (const std::vector<std::string>& entries : names.of_state) {
    for (size_t i = 1; i < entries.size(); ++i) {
      ASSIGN_OR_RETURN(const bool are_equal,
                       HaveEqualValues(weights.at(entries[0]), weights.at(entries[i])));
      if (!are_equal) return absl::StrCat(entries[0], " and ", entries[i]);
    }
  }
  return std::nullopt;
}

Unmatched UseWeights(const Weights& weights, const std::vector<bool>& leave, bool all_buffers,
                     Model& model) {
  const WeightNames names = MatchNames(weights, model, all_buffers);
  Unmatched unmatched;
  unmatched.unused = names.unused;
  for (int index = 0; index < std::ssize(model.graph.state); ++index) {
    const State& state = model.graph.state[index];
    if (leave[index]) continue;
    if (names.of_state[index].empty()) {
      if (state.is_saved) unmatched.missing.push_back(index);
      continue;
    }
    const std::string& name = names.of_state[index][0];
    const absl::Status fit = CheckFit(name, weights.at(name).stored, state);
    if (!fit.ok()) unmatched.misfits.emplace_back(fit.message());
    model.initial[index] = weights.at(name).read;
    model.extents[index] = weights.at(name).extents;
  }
  return unmatched;
}

}  // namespace lockstep
