// Runs a schedule.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "worker/engine/train/link.h"
#include "worker/engine/train/parameters.h"
#include "worker/engine/train/reducer.h"
#include "worker/engine/train/tile_run.h"

namespace lockstep {

// One tile of a pass.
struct TileWork {
  std::unique_ptr<TileRun> run;  // Null if the rank has no tile in the round.
  double weight = 0;             // The gradient of its loss.
};

// To the neighbouring stages, where there are any.
struct Links {
  std::optional<Link> values_in, values_out, gradients_in, gradients_out;
};

struct PassSetting {
  const Flow& flow;
  const Stage& stage;
  Links& links;
  Parameters& parameters;
  std::function<TileWork(int round)> start_round;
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

PassResult Execute(std::span<const Action> actions, const PassSetting& setting);

}  // namespace lockstep
