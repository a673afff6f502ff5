#pragma once

#include <map>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "worker/engine/models/model.h"
#include "worker/engine/schedule/schedule.h"
#include "worker/engine/train/buffers.h"
#include "worker/engine/train/optimizer.h"
#include "worker/engine/train/parameters.h"

namespace lockstep {

// A rank's rows of a batch, for one of its tiles.
struct Tile {
  int64_t first_row = 0;
  int64_t rows = 0;
  // One for each input of the graph, on the mesh's device; undefined if it is absent.
  std::vector<at::Tensor> inputs;
};

// A mean loss over all tiles, as a fraction.
struct Loss {
  double sum = 0;
  double count = 0;

  double mean() const { return count == 0 ? 0 : sum / count; }
};

// One model that trains on a mesh with the axes replicate and shard. Every method that changes it
// is collective, and the results depend on the tiles but not on the mesh.
class Session {
 public:
  struct Options {
    Deal deal;
    bool is_ordered = true;
    uint64_t seed = 0;
    v1::Optimizer optimizer;
    std::vector<ParameterRule> rules;
  };

  // `mesh` and `model` must outlive the session.
  Session(Mesh& mesh, const Model& model, const Options& options);

  // Gives each rank its own part of the initial state, and no more.
  absl::Status Initialise();

  // Runs forward and backward on `tiles`, which are this rank's by the deal. If nothing counts
  // towards the loss, nothing runs and there are no gradients.
  Loss ComputeGradients(int64_t step, std::span<const Tile> tiles);
  double GradientNorm();
  // Clips the gradients, whose `norm` is given, updates the parameters and drops the gradients.
  void Step(double norm, double learning_rate);

  // Runs forward in eval mode with tile 0's buffers, and changes nothing. A tile may have no rows.
  Loss Evaluate(int64_t step, std::span<const Tile> tiles);

  const Graph& graph() const { return model_.graph; }
  const Parameters& parameters() const { return parameters_; }
  const Buffers& buffers() const { return buffers_; }
  const Optimizer& optimizer() const { return optimizer_; }
  // By parameter, as 1-D tensors.
  const std::map<int, DistributedTensor>& gradients() const { return gradients_; }

 private:
  Loss RunPass(Pass pass, int64_t step, std::span<const Tile> tiles);
  TileContext ContextOf(Pass pass, int64_t step, const Tile& tile) const;
  Values ValuesOf(Pass pass, int round, const Tile& tile) const;
  double CountOf(Pass pass, int64_t step, int round, Tile tile) const;
  // `terms` are those of this rank's tiles.
  double SumOverTiles(std::span<const double> terms);

  Mesh& mesh_;
  const Model& model_;
  Options options_;
  Flow flow_;
  std::vector<int> own_tiles_;
  std::vector<int> count_nodes_;
  Parameters parameters_;
  Buffers buffers_;
  Optimizer optimizer_;
  std::map<Pass, std::vector<Action>> schedules_;
  std::map<int, DistributedTensor> gradients_;
};

}  // namespace lockstep
