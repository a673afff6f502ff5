#pragma once

// Muon, which orthogonalises the momentum of each matrix, as torch.optim.Muon does.

#include <memory>
#include <vector>

#include "worker/engine/graph/graph.h"
#include "worker/engine/optim/update_rule.h"

namespace lockstep {

// Whether Muon can update the tensor: a matrix, or a stack of matrices.
inline bool HasMatrices(const State& state) {
  return state.role == State::kParameter && state.shape.size() == (state.is_stack ? 3 : 2);
}

// Marks the tensors of the graph's state that Muon updates by default: those that have matrices,
// except the tables of embeddings and the tensors of the last layer.
std::vector<bool> HiddenMatrices(const Graph& graph);

// Returns the rule for `state`, which must have matrices. `spec` must have its defaults.
std::shared_ptr<const UpdateRule> MakeMuonRule(const v1::Optimizer::Muon& spec, const State& state);

}  // namespace lockstep
