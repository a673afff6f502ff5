#pragma once

#include <ATen/OpMathType.h>

#include <map>
#include <vector>

#include "worker/engine/graph/call.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

class LayerTracker;
class Tracer;

// What follows a pass node by node. Either may be null.
struct Followers {
  LayerTracker* tracker = nullptr;  // Of the first tile.
  Tracer* tracer = nullptr;
};

// An undefined sum has no terms yet. Sums of 16-bit terms are fp32.
inline void AddTo(at::Tensor& sum, const at::Tensor& term) {
  sum = sum.defined() ? sum.to(at::toOpMathType(sum.scalar_type())).add(term) : term;
}

// The way of some tiles through a graph and back, a unit at a time and side by side. Autograd's
// history ends at each unit's border, where values are contiguous and aligned, so a unit's bits do
// not depend on its neighbours.
class Wave {
 public:
  // What these refer to must outlive the wave.
  struct Setting {
    const Graph& graph;
    const Flow& flow;
    // The last unit's backward follows its forward at once, so that one is never run again.
    bool recomputes = false;
    Followers followers = {};
  };

  // The values of `tiles` hold their inputs and buffers.
  Wave(const Setting& setting, std::vector<TileValues> tiles);

  size_t size() const { return tiles_.size(); }

  // `parameters` are those of the unit's flow, and require a gradient or not.
  void Forward(int unit, const std::vector<at::Tensor>& parameters);
  // After the last unit's forward: returns a tile's loss, and makes `weight` its gradient.
  at::Tensor EndForward(size_t tile, double weight);
  // For each tile, the gradient of each of `parameters`; undefined for one that has none.
  std::vector<std::vector<at::Tensor>> Backward(int unit,
                                                const std::vector<at::Tensor>& parameters);

  // What crosses the border of a pipeline stage. TakeValues ends the forward; a gradient may be
  // None.
  Values TakeValues(size_t tile, const std::vector<ValueId>& ids);
  void PutValues(size_t tile, const std::vector<ValueId>& ids, const Values& values);
  Values TakeGradients(size_t tile, const std::vector<ValueId>& ids);
  void PutGradients(size_t tile, const std::vector<ValueId>& ids, const Values& gradients);

 private:
  struct Tape {
    // Each leaf that stands for a parameter, with its index.
    std::vector<std::pair<size_t, at::Tensor>> parameters;
    std::map<ValueId, at::Tensor> inputs;
    std::map<ValueId, at::Tensor> outputs;
  };

  struct History {
    std::map<int, Tape> tapes;  // By unit.
    // What each unit that will be run again has read.
    std::map<int, Values> reads;
    // Of the values that cross a border, summed over the units that have read them so far.
    std::map<ValueId, at::Tensor> gradients;
  };

  void Run(int unit, const std::vector<at::Tensor>& parameters, bool is_rerun);
  void Rerun(int unit, const std::vector<at::Tensor>& parameters);

  Setting setting_;
  std::vector<TileValues> tiles_;
  std::vector<History> histories_;
};

}  // namespace lockstep
