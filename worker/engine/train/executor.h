// Runs a schedule.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "worker/engine/train/parameters.h"
#include "worker/engine/train/reducer.h"
#include "worker/engine/train/tile_run.h"

namespace lockstep {

// One tile of a pass.
struct TileWork {
  std::unique_ptr<TileRun> run;  // Null if the rank has no tile in the round.
  double weight = 0;             // The gradient of its loss.
};

struct PassSetting {
  const Flow& flow;
  Parameters& parameters;
  std::function<TileWork(int round)> start_round;
  std::function<bool(int parameter)> is_trained;
  std::function<std::unique_ptr<Reducer>(int bucket)> make_reducer;
};

struct PassResult {
  // By round.
  std::map<int, at::Tensor> losses;
  // By parameter, for those that have one.
  std::map<int, DistributedTensor> gradients;
};

PassResult Execute(std::span<const Action> actions, const PassSetting& setting);

}  // namespace lockstep
