#pragma once

// Lets update rules work on whole tensors. Each tensor, or each expert of a stack, is gathered on
// one of the ranks that hold some of it, and the result goes back to all of those. So the work is
// spread over every axis of the mesh, and no bit depends on the shards.

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "worker/engine/state/model_state.h"

namespace lockstep {

class WholeTensors {
 public:
  // What to do with one parameter.
  struct Work {
    // Tensors that are sharded as the parameter is. All are gathered, and all are written back.
    std::vector<ModelState::ByEntry> tensors;
    // The dtype in which they travel, and in which `change` gets them.
    at::ScalarType dtype;
    std::function<void(const std::vector<at::Tensor>& wholes)> change;
  };

  // Collective. `indices` are the parameters that Run may get. `state` must outlive this.
  WholeTensors(const ModelState& state, const std::vector<int>& indices);

  // Collective. `work` is by index, and must have the same keys on all ranks.
  void Run(const std::map<int, Work>& work) const;

 private:
  // Consecutive elements of one tensor slice of a matrix.
  struct Fragment {
    int rank = 0;
    int64_t first = 0;
    int64_t length = 0;
    std::optional<Stripe> stripe;
  };
  // A whole tensor, or one expert of a stack.
  struct Matrix {
    int index = 0;
    int64_t expert = 0;
    // The rank that works on it.
    int worker = 0;
    // What each rank holds, and what the worker needs from the others.
    std::vector<Fragment> held = {};
    std::vector<Fragment> fetched = {};
  };
  class Assembly;

  void Assign(std::vector<Matrix> matrices);
  // Each rank works on at most one of `wave`.
  void RunWave(const std::vector<const Matrix*>& wave, const std::map<int, Work>& work) const;
  // Returns this rank's elements of a fragment, in each of the work's tensors.
  std::vector<at::Tensor> Locate(const Matrix& matrix, const Fragment& fragment,
                                 const Work& work) const;

  const ModelState& state_;
  Communicator& world_;
  std::vector<std::vector<Matrix>> waves_;
};

}  // namespace lockstep
