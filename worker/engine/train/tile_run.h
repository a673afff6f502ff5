#pragma once

#include <map>
#include <vector>

#include "worker/engine/graph/call.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

// One tile's way through a graph and back, a unit at a time. Autograd's history ends at each unit's
// border, where values are contiguous and aligned, so a unit's bits do not depend on its
// neighbours.
class TileRun {
 public:
  // `values` holds the inputs and buffers. `graph` and `flow` must outlive this.
  TileRun(const Graph& graph, const Flow& flow, TileContext context, Values values);

  // `parameters` are those of the unit's flow. They are leaves, which require a gradient or not.
  void Forward(int unit, std::vector<at::Tensor> parameters);

  // After the last unit's forward: returns the loss, and makes `weight` its gradient.
  at::Tensor EndForward(double weight);

  // The gradient of each of the unit's parameters; undefined for one that has none.
  std::vector<at::Tensor> Backward(int unit);

  // What crosses the border of a pipeline stage. TakeValues ends the forward; a gradient may be
  // None.
  Values TakeValues(const std::vector<ValueId>& ids);
  void PutValues(const std::vector<ValueId>& ids, const Values& values);
  Values TakeGradients(const std::vector<ValueId>& ids);
  void PutGradients(const std::vector<ValueId>& ids, const Values& gradients);

 private:
  struct Tape {
    std::vector<at::Tensor> parameters;
    std::map<ValueId, at::Tensor> inputs;
    std::map<ValueId, at::Tensor> outputs;
  };

  const Graph& graph_;
  const Flow& flow_;
  TileContext context_;
  Values values_;
  std::vector<Tape> tapes_;
  // Of the values that cross a border, summed over the units that have read them so far.
  std::map<ValueId, at::Tensor> gradients_;
};

}  // namespace lockstep
