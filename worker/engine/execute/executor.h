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
#include "worker/engine/state/gradients.h"
#include "worker/engine/state/reducer.h"

namespace lockstep {

// The links to the previous and the next pipeline stage, where those exist.
struct StageLinks {
  std::optional<StageLink> earlier, later;
};

// What the actions of one pass work on.
struct PassSetting {
  const RankLayout& layout;
  StageLinks& links;
  Parameters& parameters;
  Unreduced& unreduced;
  // If false, the actions that reduce gradients are skipped, and gradients add up in `unreduced`.
  bool syncs = true;
  LayerTracker* tracker = nullptr;
  // Gives the rank's micro-batches of some consecutive rounds, or null if it has none in them.
  std::function<std::unique_ptr<TileGroup>(int round, int rounds)> start_group;
  // Gives the gradient with which the backward of a round's loss starts. It is null for a pass
  // that stops short of the loss.
  std::function<double(int round)> weight_of;
  std::function<bool(int entry)> is_trained;
  std::function<std::unique_ptr<Reducer>(int bucket)> make_reducer;
};

struct PassResult {
  // The loss of each round's micro-batch. Only the last pipeline stage has any.
  std::map<int, at::Tensor> losses;
  // This rank's shard of each bucket's reduced gradient.
  std::map<int, at::Tensor> gradients;
  // The entries that got a gradient in this pipeline stage.
  std::set<int> reached;
  // In eval mode, the sum of the tallies of those micro-batches, if the graph has one.
  at::Tensor tally = {};
};

// Carries out the actions of a schedule, in order. One executor serves one pass.
class Executor {
 public:
  // `actions`, and all that `setting` refers to, must outlive the executor.
  Executor(std::span<const Action> actions, PassSetting setting);

  // Runs the actions up to the last forward. With several rounds, those include the backwards of
  // the earlier rounds.
  void RunForwards();
  // Runs the remaining actions.
  PassResult Finish();

 private:
  void Run(const Action& action);
  // Waits for the all-gathers of the unit's parameters, and returns them.
  std::vector<at::Tensor> ParametersOf(int unit);
  // Null if the rank has no micro-batch in the round.
  TileGroup* GroupOf(int round);
  void Gather(const Action& action);
  // Sends or receives at a pipeline stage's boundary.
  void Cross(const Action& action);
  void Forward(const Action& action);
  void Backward(const Action& action);
  // Turns the gradient of a stack's leaf into what the rank stores of it, for each subtree of the
  // micro-batches that it has served.
  at::Tensor BySubtree(const State& stack, at::Tensor gradient, int round) const;
  void ReduceScatter(const Action& action);

  std::span<const Action> actions_;  // Those still to run.
  PassSetting setting_;
  const Flow& flow_;
  Parameters& parameters_;
  int width_ = 1;  // How many rounds a tile group spans.
  // The values that come from the previous stage, and those that go to the next.
  std::vector<ValueId> incoming_;
  std::vector<ValueId> outgoing_;
  Values leaving_;  // What a send holds back, to go in one exchange with the next receive.
  std::map<int, std::unique_ptr<TileGroup>> groups_;  // By first round.
  std::map<int, std::unique_ptr<Reducer>> reducers_;  // By bucket.
  PassResult result_;
};

}  // namespace lockstep
