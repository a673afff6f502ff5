// Runs a schedule.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "worker/engine/execute/stage_link.h"
#include "worker/engine/execute/tile_group.h"
#include "worker/engine/state/parameters.h"
#include "worker/engine/state/reducer.h"

namespace lockstep {

// To the neighbouring stages, where there are any.
struct Links {
  std::optional<Link> earlier, later;
};

// Gradients that have not left for their owners: by round and unit, and then by parameter.
using Unsent = std::map<std::pair<int, int>, std::map<int, at::Tensor>>;

struct PassSetting {
  const Graph& graph;
  const Flow& flow;
  const Stage& stage;
  Links& links;
  Parameters& parameters;
  Unsent& unsent;
  // If not, gradients only add up in `unsent`.
  bool syncs = true;
  LayerTracker* tracker = nullptr;
  // Gives the rank's tiles of some rounds, or null if it has none there.
  std::function<std::unique_ptr<Wave>(int round, int rounds)> start_wave;
  // The gradient of a tile's loss.
  std::function<double(int round)> weight_of;
  std::function<bool(int parameter)> is_trained;
  std::function<std::unique_ptr<Reducer>(int bucket)> make_reducer;
};

struct PassResult {
  // By round, on the last stage.
  std::map<int, at::Tensor> losses;
  // By bucket, this rank's shard.
  std::map<int, at::Tensor> gradients;
  // The parameters that backward reached in this stage.
  std::set<int> reached;
};

class Executor {
 public:
  // `actions`, and all that `setting` refers to, must outlive the executor.
  Executor(std::span<const Action> actions, PassSetting setting);

  // Runs up to the last forward. With several rounds, the earlier ones' backwards lie before it.
  void RunForwards();
  // Runs the rest.
  PassResult Finish();

 private:
  void Run(const Action& action);
  // Waits for the unit's parameters, and returns them.
  std::vector<at::Tensor> ParametersOf(int unit);
  // Null if the rank has no tile in the round.
  Wave* WaveOf(int round);
  void Gather(const Action& action);
  void Cross(const Action& action);
  void Forward(const Action& action);
  void Backward(const Action& action);
  void Scatter(const Action& action);

  std::span<const Action> actions_;  // Those still to run.
  PassSetting setting_;
  Parameters& parameters_;
  int width_ = 1;  // The rounds in a wave.
  std::vector<ValueId> incoming_;
  std::vector<ValueId> outgoing_;
  Values leaving_;  // Of a send that waits for the receive that it joins.
  std::map<int, std::unique_ptr<Wave>> waves_;  // By first round.
  std::map<int, std::unique_ptr<Reducer>> reducers_;
  PassResult result_;
};

}  // namespace lockstep
