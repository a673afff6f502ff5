#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "worker/engine/execute/batch_loss.h"
#include "worker/engine/execute/cuda_graph_runner.h"
#include "worker/engine/execute/executor.h"
#include "worker/engine/state/gradients.h"

namespace lockstep {

// Whether a training pass is preceded by one that only counts the experts' loads. A backward needs
// those of the whole batch. If a rank has several micro-batches, running all their forwards first
// would make its memory grow with their number, so each forward runs twice instead.
bool CountsLoadsFirst(const Graph& graph, const Deal& deal);

// Runs passes on one rank. A pass takes one batch forward through the model and, in training,
// backward; it reads the model's state and adds to the gradients.
class PassRunner {
 public:
  struct Options {
    // Whether gradients are added by the tree sum, or else by the backend's collectives.
    bool is_ordered = true;
    uint64_t seed = 0;
    std::optional<at::ScalarType> autocast;
    // Whether each training pass starts with the first micro-batch's buffers, as under DDP.
    bool broadcasts_buffers = false;
    bool recomputes = false;
    bool prefetches = true;
    // By index, the number of steps at the start in which a parameter gets no gradient.
    std::vector<int64_t> frozen_steps;
    // If set, training passes that repeat become CUDA graphs.
    CudaGraphRunner::Capture capture;
  };

  // What differs from one pass to the next, besides its inputs.
  struct Request {
    int64_t step = 0;
    bool is_training = true;
    // If false, the gradients stay unreduced on this rank, and a later pass reduces them.
    bool syncs = true;
    double loss_scale = 1;
    Followers followers = {};
  };

  // Collective: it forms every group that a pass needs. `state` and `gradients` must outlive it.
  PassRunner(ModelState& state, Gradients& gradients, Options options);
  PassRunner(const PassRunner&) = delete;
  PassRunner& operator=(const PassRunner&) = delete;

  // Starts a pass on this rank's micro-batches, and Finish completes it. Both are collective. If
  // nothing in the batch counts towards the loss, nothing runs.
  void Start(const Request& request, std::vector<Tile> tiles);
  void Finish();

  // The loss of the last pass that was finished.
  const BatchLoss& loss() const { return loss_; }

  // Adds up the tallies of the last pass, which was in eval mode. Collective.
  Loss SumTallies() const;

  // The number over which the last pass's loss is a mean. With a balancing loss, which has a count
  // of its own, it is the number of target tokens.
  double targets() const { return targets_; }

  // Adds up the ranks' logs of the last pass. Collective.
  RoutingLog SumRouting() const;
  // Frees the CUDA graph, if there is one, to make room for other work.
  void DropCudaGraph();

 private:
  void JoinGroups();
  void ExchangeRows();
  void SumTotals();
  void CountTargets();
  // Prepares `batch_loads_`, by a pass of its own if need be.
  void CountLoads();
  // Without `reaches_loss`, the pass runs only the nodes that the batch's loads need.
  PassSetting SettingOf(bool reaches_loss);
  bool IsTrained(int entry) const;
  // Null if this rank has nothing to compute in those rounds.
  std::unique_ptr<TileGroup> StartTileGroup(bool reaches_loss, int round, int rounds);
  ExpertPeers PeersIn(int round) const;
  PassResult RunAsCudaGraph();
  // In both, the round kStandIn stands for `stand_in_`.
  TileContext ContextOf(int round) const;
  Values Bind(int round, const Tile& tile) const;

  static constexpr int kStandIn = -1;

  const RankLayout& layout_;
  ModelState& state_;
  Gradients& gradients_;
  const Options options_;
  PerAxis<Slices> slices_;
  StageLinks links_;
  DataTiles data_tiles_;
  std::map<Pass, std::vector<Action>> schedules_;
  bool has_documents_ = false;
  bool counts_next_tokens_ = false;
  double targets_ = 0;
  bool needs_batch_rows_ = false;
  std::vector<std::vector<int>> total_nodes_;  // The nodes that compute each of the graph's totals.
  Communicator* expert_group_ = nullptr;  // Null without an expert axis, and so is `stand_in_`.
  std::optional<Tile> stand_in_;
  // The node that gives the batch's loads, if the graph has one, and the nodes that it needs.
  const Node* loads_node_ = nullptr;
  std::vector<bool> loads_need_;
  std::vector<Action> counting_schedule_;
  BatchLoss loss_;
  std::optional<CudaGraphRunner> cuda_graphs_;

  // The pass that is under way.
  Request request_;
  std::vector<Tile> tiles_;
  std::vector<int64_t> documents_;    // How many documents each of `tiles_` has.
  std::vector<int64_t> next_tokens_;  // The value of Argument::kNextTokens for each.
  at::Tensor tally_;
  RoutingLog routing_;
  std::optional<BatchLoads> batch_loads_;
  int64_t batch_rows_ = 1;
  std::vector<at::Tensor> totals_;
  std::optional<Executor> executor_;
};

}  // namespace lockstep
