#pragma once

#include <ATen/OpMathType.h>

#include <map>
#include <vector>

#include "worker/engine/graph/call.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

class LayerTracker;
class Tracer;

// The observers that are called for each node of a pass. Either may be null.
struct Followers {
  LayerTracker* tracker = nullptr;  // It sees only the rank's first micro-batch.
  Tracer* tracer = nullptr;
};

// Adds `term` to `sum`, which is undefined before its first term. 16-bit terms are added in fp32.
inline void AddTo(at::Tensor& sum, const at::Tensor& term) {
  sum = sum.defined() ? sum.to(at::toOpMathType(sum.scalar_type())).add(term) : term;
}

// Micro-batches that go through a graph together, forward and backward, one unit at a time. A group
// has one micro-batch, unless an operator such as synchronised batch norm couples them.
//
// Autograd's history ends at each unit's boundary, where values are dense and aligned. So a unit's
// bits do not depend on whether its neighbours run on the same rank.
class TileGroup {
 public:
  // What these refer to must outlive the group.
  struct Setting {
    const Graph& graph;
    const Flow& flow;
    // Whether a unit drops its activations, and runs its forward again before its backward. The
    // last unit never does, as its backward follows at once.
    bool recomputes = false;
    Followers followers = {};
    // If set, only the nodes that it marks run, and no backward follows.
    const std::vector<bool>* only = nullptr;
  };

  // The values of `tiles` must already hold their inputs and the buffers.
  TileGroup(const Setting& setting, std::vector<TileValues> tiles);

  size_t size() const { return tiles_.size(); }
  // See ExpertPeers. Of a stand-in's results, only the gradients of the stacks mean anything.
  bool is_stand_in() const { return tiles_[0].context.experts.is_stand_in; }

  // `parameters` are those that the unit's flow lists. The trained ones require a gradient.
  void Forward(int unit, const std::vector<at::Tensor>& parameters);
  // The graph's tally of a micro-batch, if it has one. Call it before EndForward.
  at::Tensor TallyOf(size_t tile) const;
  // Call after the last unit's forward. Returns a micro-batch's loss, and sets its gradient to
  // `weight`.
  at::Tensor EndForward(size_t tile, double weight);
  // Returns, for each micro-batch, the gradient of each of `parameters`, or an undefined tensor.
  std::vector<std::vector<at::Tensor>> Backward(int unit,
                                                const std::vector<at::Tensor>& parameters);

  // These move values and gradients across a pipeline stage's boundary. TakeValues also drops the
  // micro-batch's other values. A gradient may be None.
  Values TakeValues(size_t tile, const std::vector<ValueId>& ids);
  void PutValues(size_t tile, const std::vector<ValueId>& ids, const Values& values);
  Values TakeGradients(size_t tile, const std::vector<ValueId>& ids);
  void PutGradients(size_t tile, const std::vector<ValueId>& ids, const Values& gradients);

 private:
  // The two ends of the autograd history of one unit.
  struct Tape {
    // Each leaf that stands for a parameter, with the parameter's position in the unit's flow.
    std::vector<std::pair<size_t, at::Tensor>> parameters;
    std::map<ValueId, at::Tensor> inputs;
    std::map<ValueId, at::Tensor> outputs;
  };

  struct History {
    std::map<int, Tape> tapes;  // By unit.
    // The inputs of each unit that will be recomputed.
    std::map<int, Values> reads;
    // The gradients of values that cross a boundary, summed over the backwards so far.
    std::map<ValueId, at::Tensor> gradients;
  };

  void Run(int unit, const std::vector<at::Tensor>& parameters, bool is_rerun);
  void Rerun(int unit, const std::vector<at::Tensor>& parameters);

  Setting setting_;
  std::vector<TileValues> tiles_;
  std::vector<History> histories_;
};

}  // namespace lockstep
