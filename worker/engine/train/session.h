#pragma once

#include <map>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "worker/engine/execute/cuda_graph_runner.h"
#include "worker/engine/execute/executor.h"
#include "worker/engine/observe/measure.h"
#include "worker/engine/optim/optimizer.h"
#include "worker/engine/optim/scaler.h"
#include "worker/engine/partition/partition.h"
#include "worker/engine/state/buffers.h"
#include "worker/engine/train/memory_options.h"

namespace lockstep {

// A rank's rows of a batch, for one of its tiles.
struct Tile {
  int64_t first_row = 0;
  int64_t rows = 0;
  // One for each input of the graph, on the mesh's device; undefined if it is absent.
  std::vector<at::Tensor> inputs;
  // The same in the host's memory, if they are at hand. With them, no step waits for a GPU to
  // count.
  std::vector<at::Tensor> on_host = {};
};

// A mean loss over all tiles, as a fraction.
struct Loss {
  double sum = 0;
  double count = 0;

  double mean() const { return count == 0 ? 0 : sum / count; }
};

// One model that trains on a mesh with the axes of axes.h. Its constructor and every method that
// changes it are collective, and the results depend on the cut but not on the mesh.
class Session {
 public:
  struct Options {
    Deal deal;
    PerAxis<int> slices = {1, 1};
    // The first unit of each stage, and then the number of units.
    std::vector<int> stages;
    bool is_ordered = true;
    uint64_t seed = 0;
    v1::Optimizer optimizer;
    // By the model's state.
    std::vector<ParameterRule> rules;
    // The type of autocast. fp16 comes with a Scaler.
    std::optional<at::ScalarType> autocast = {};
    bool broadcasts_buffers = false;
    Savers savers = {};
    // With it, passes that repeat are replayed. WhyNoReplay must have nothing against the graph.
    Replayer::Recorder recorder = nullptr;
  };

  // `part` is this rank's. `model` must outlive the session.
  Session(const Mesh& mesh, const Model& model, Part part, const Options& options);

  // What one entry of the model's state starts as.
  struct Start {
    // One for all copies of a buffer, or one for each.
    std::vector<InitialValue> copies;
    int64_t updates = 0;
    // If there were updates, in the order of Optimizer::StateNames.
    std::vector<InitialValue> optimizer_state = {};
  };

  // Gives each rank its own part of the initial state, and no more.
  absl::Status Initialise();
  // The same for any state, by the model's.
  absl::Status Load(const std::vector<Start>& starts, const Scaler& scaler);

  // A session starts in training mode. In eval mode a forward uses tile 0's buffers, changes
  // nothing, needs no backward, and may have tiles with no rows.
  void Train() { is_training_ = true; }
  void Eval();
  // While this is off, each tile's gradients only add up where they are, and buffers are not
  // broadcast. The next backward with it on sums the totals.
  void set_sync(bool syncs);

  // `tiles` are this rank's by the deal. If nothing counts towards the loss, nothing runs. In
  // training, Backward must come before anything else, or that throws. A rank with several tiles
  // runs the backwards of all but the last here, to bound its memory.
  void Forward(int64_t step, std::vector<Tile> tiles, Followers followers = {});
  // Adds to the gradients.
  void Backward();
  // Of the last backward, or forward in eval mode. On a GPU the host waits here, and not in
  // Forward, Backward or Step, unless there is a scaler or LARC.
  Loss loss() const;
  // The same and a GradientNorm, in one wait.
  std::pair<Loss, double> LossAnd(const at::Tensor& norm) const;

  // One fp64, on the mesh's device.
  at::Tensor GradientNorm() const;
  void ZeroGradients();
  // Clips the gradients, whose `norm` is given, updates the parameters and drops the gradients. If
  // the scaler finds the norm not finite, it only lowers its scale.
  void Step(const at::Tensor& norm, double learning_rate);
  const std::optional<Scaler>& scaler() const { return scaler_; }

  void set_scaler(const std::optional<Scaler>& scaler) { scaler_ = scaler; }

  // The memory of this rank's parameters and of its buffers, which is all that a pass reads. A
  // session in the same place of an equal mesh has tensors of the same sizes.
  std::vector<at::Tensor> LocalParameters() const { return parameters_.Shards(); }
  std::vector<at::Tensor> LocalBuffers() const { return buffers_.Held(); }
  // Of all of this rank's elements, whether it answers for them or not.
  int64_t FingerprintOfLocalGradients() const;

  // This rank's part of the model.
  const Part& part() const { return part_; }
  const Graph& own_graph() const { return part_.graph; }
  // The whole model's. The indices below are those of its state.
  const Graph& graph() const { return model_.graph; }
  const std::vector<int>& own_tiles() const { return own_tiles_; }
  // Whether this is the one rank that answers for its tiles' inputs.
  bool answers_for_tiles() const;

  // Over the mesh, these give each element of a tensor once.
  Share ShareOfState(int index, int copy = 0) const;
  Share ShareOfOptimizerState(int index, size_t slot) const;
  std::map<int, Share> SharesOfGradients() const;
  // How many steps have changed a parameter.
  int64_t updates(int index) const { return updates_[index]; }
  const Options& options() const { return options_; }

 private:
  void JoinGroups();
  void CheckIdle(std::string_view attempt) const;
  std::unique_ptr<Wave> StartWave(int round, int rounds, Followers followers) const;
  // What a tile's loss is multiplied by, to give its term of the sum.
  double FactorOf(int round) const;
  void FinishPass();
  PassResult ReplayOrRun();
  std::unique_ptr<Reducer> MakeReducer(int bucket) const;
  void TakeGradients(const PassResult& result);
  void AdaptGradients(double learning_rate);
  void NormaliseRows();
  TileContext ContextOf(int round) const;
  int64_t DocumentsOf(const Tile& tile) const;
  Values ValuesOf(int round, const Tile& tile) const;
  double CountOf(int round) const;
  // These give every rank the bits of each data tile's term, from those of its own rounds.
  std::vector<double> ShareCounts(const std::vector<double>& counts);
  at::Tensor ShareLosses(const std::map<int, at::Tensor>& losses);
  // `flat` gives the tensor for an entry of the part's state.
  Share ShareOf(int index, const std::function<DistributedTensor(int entry)>& flat) const;

  Mesh mesh_;
  Mesh data_mesh_;
  const Model& model_;
  Part part_;
  Options options_;
  Flow flow_;
  Stage stage_;
  std::vector<int> own_tiles_;
  std::vector<int> count_nodes_;
  bool counts_on_host_ = false;
  bool has_documents_ = false;
  Parameters parameters_;
  Buffers buffers_;
  Optimizer optimizer_;
  PerAxis<Slices> slices_;
  Links links_;
  DataTiles data_tiles_;
  std::optional<Scaler> scaler_;
  // For each entry of the model's state, those of the part's that this rank answers for.
  std::vector<std::vector<int>> answered_;
  std::map<Pass, std::vector<Action>> schedules_;
  // By the model's state, and alike on all ranks.
  std::vector<int64_t> has_gradient_;
  std::vector<int64_t> updates_;
  // By the part's state.
  Optimizer::Gradients gradients_;
  Unsent unsent_;

  bool is_training_ = true;
  bool syncs_ = true;
  bool awaits_backward_ = false;
  // The pass that is under way.
  int64_t step_ = 0;
  std::vector<Tile> tiles_;
  std::vector<int64_t> documents_;  // Of each of them.
  std::optional<Executor> executor_;
  std::optional<Replayer> replayer_;
  bool is_followed_ = false;
  double count_ = 0;
  at::Tensor loss_terms_;
};

}  // namespace lockstep
