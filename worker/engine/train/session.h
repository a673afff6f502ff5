#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "worker/engine/execute/pass_runner.h"
#include "worker/engine/mesh/axes.h"
#include "worker/engine/observe/measure.h"
#include "worker/engine/optim/optimizer.h"
#include "worker/engine/train/memory_options.h"

namespace lockstep {

// One rank's handle on a model that trains on a mesh. Its results depend on the cut, and not on the
// mesh. The constructor and every method that changes the session are collective.
//
// A step is Forward, Backward, GradientNorm and Step; examples/session.cc shows a whole program.
// The session only keeps those calls in order. ModelState holds the tensors, PassRunner runs the
// forward and the backward, and Optimizer makes the update.
//
// An `index` is a tensor's position in `graph().state`.
class Session {
 public:
  struct Options {
    // The number of micro-batches, the mesh's replicate and shard sizes, and the ZeRO stage.
    Deal deal = {};
    // The cut along the tensor and the spatial axis, with which the part was made.
    PerAxis<int> slices = {1, 1};
    // The first unit of each pipeline stage, and then the number of units. Empty means one stage.
    std::vector<int> stages = {};
    // If false, the backend adds up the gradients, and the bits may depend on the mesh.
    bool is_ordered = true;
    uint64_t seed = 0;
    v1::Optimizer optimizer = {};
    // The optimizer settings of each of the model's tensors, by index. If the list is empty, every
    // tensor takes the settings in `optimizer`.
    std::vector<ParameterRule> rules = {};
    // The 16-bit type of autocast, if it is on. fp16 comes with loss scaling.
    std::optional<at::ScalarType> autocast = {};
    // Whether each training forward starts with the first micro-batch's buffers, as under DDP.
    bool broadcasts_buffers = false;
    // How the session trades time for memory.
    MemoryOptions savers = {};
    // If set, passes that repeat become CUDA graphs. WhyNoCudaGraph must accept the model.
    CudaGraphRunner::Capture recorder = nullptr;
  };

  // `mesh` has the axes of TrainingAxes. `part` is this rank's, from Partition. `model` must
  // outlive the session. Options that do not fit the mesh or the model throw c10::Error.
  Session(const Mesh& mesh, const Model& model, Part part, const Options& options);
  // For a model that is not cut along the tensor or the spatial axis.
  Session(const Mesh& mesh, const Model& model, const Options& options);

  // The values with which one of the model's tensors starts.
  struct Start {
    // One value for all copies of a buffer, or one for each micro-batch's copy.
    std::vector<InitialValue> copies;
    int64_t updates = 0;
    // If there were updates: the optimizer's state, in the order of Optimizer::StateNames.
    std::vector<InitialValue> optimizer_state = {};
  };

  // Gives the model its initial values. Each rank draws or reads only its own shards.
  absl::Status Initialise();
  // Gives the model and the optimizer any other state. `starts` are by index.
  absl::Status Load(const std::vector<Start>& starts, const Scaler& scaler);
  // Gives one of the model's tensors another value, and leaves the optimizer's state as it is.
  absl::Status Overwrite(int index, const InitialValue& value) {
    return state_.Load(index, {value});
  }

  // A session starts in training mode. In eval mode a forward uses the first micro-batch's buffers,
  // changes nothing, needs no backward, and accepts micro-batches with no rows.
  void Train() { is_training_ = true; }
  void Eval();
  // While sync is off, as under DDP's no_sync, gradients add up on each rank with no communication,
  // and buffers are not broadcast. The next backward with sync on reduces the totals.
  void set_sync(bool syncs);

  // `tiles` are the micro-batches that own_tiles() lists. If nothing in the batch counts towards
  // the loss, nothing runs. In training mode the next call that changes the session must be
  // Backward, or it throws. To bound its memory, a rank runs the backwards of its earlier
  // micro-batches here.
  void Forward(int64_t step, std::vector<Tile> tiles, Followers followers = {});
  // Adds the batch's gradients to those that have accumulated since the last Step.
  void Backward();
  // The loss of the last backward or, in eval mode, of the last forward. On a GPU the host waits
  // for the device here; it does not in Forward, Backward or Step, unless fp16 or LARC is on.
  Loss loss() const { return passes_.loss().Read(); }
  // The right predictions among all those of the last forward, which was in eval mode. The count is
  // 0 if the graph has no tally. Collective.
  Loss Accuracy() const { return passes_.SumTallies(); }
  // The number over which the last forward's loss is a mean.
  double targets() const { return passes_.targets(); }
  // How the last forward has routed the batch's tokens, for each of the graph's `expert_layers`.
  // Collective.
  RoutingLog Routing() const { return passes_.SumRouting(); }
  // Reads the loss and a result of GradientNorm with one wait for the device.
  std::pair<Loss, double> LossAnd(const at::Tensor& norm) const {
    return passes_.loss().ReadWith(norm);
  }

  // The L2 norm of all gradients, as an fp64 scalar on the mesh's device. Collective.
  at::Tensor GradientNorm() const;
  void ZeroGradients();
  // Clips the gradients by `norm`, which is from GradientNorm, updates the parameters, and drops
  // the gradients. Under fp16, a norm that is not finite only lowers the loss scale.
  void Step(const at::Tensor& norm, double learning_rate);

  // The loss scaler, under fp16.
  const std::optional<Scaler>& scaler() const { return optimizer_.scaler(); }
  void set_scaler(const std::optional<Scaler>& scaler) { optimizer_.set_scaler(scaler); }

  // This rank's shards of the parameters, and its buffers: all the state that a pass reads. A
  // session in the same place of an equal mesh has tensors of the same sizes.
  std::vector<at::Tensor> LocalParameters() const { return state_.parameters().Shards(); }
  std::vector<at::Tensor> LocalBuffers() const { return state_.buffers().Held(); }
  // A fingerprint of every gradient element that this rank holds, whether it owns it or not.
  int64_t FingerprintOfLocalGradients() const;

  // The whole model's graph, and this rank's part of it.
  const Graph& graph() const { return model_.graph; }
  const Part& part() const { return layout_.part; }
  const Graph& own_graph() const { return layout_.part.graph; }
  // The numbers of the micro-batches that this rank runs, in order.
  const std::vector<int>& own_tiles() const { return layout_.own_tiles; }
  // True on exactly one of the ranks that run the same micro-batches.
  bool answers_for_tiles() const { return layout_.owns_tiles(); }

  // The elements of a tensor that this rank owns. Over the mesh, each element appears once.
  Share ShareOfState(int index, int copy = 0) const { return state_.ShareOf(index, copy); }
  Share ShareOfOptimizerState(int index, size_t slot) const;
  std::map<int, Share> SharesOfGradients() const { return gradients_.Shares(); }
  // How many steps have changed a parameter.
  int64_t updates(int index) const { return optimizer_.updates(index); }

  // The options, with their defaults filled in.
  const Options& options() const { return options_; }
  const ModelState& state() const { return state_; }
  const Optimizer& optimizer() const { return optimizer_; }

 private:
  void CheckIdle(std::string_view attempt) const;

  const Model& model_;
  const Options options_;
  const RankLayout layout_;
  ModelState state_;
  Gradients gradients_;
  Optimizer optimizer_;
  PassRunner passes_;
  bool is_training_ = true;
  bool syncs_ = true;
  bool awaits_backward_ = false;
};

}  // namespace lockstep
