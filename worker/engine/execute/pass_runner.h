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

  // Frees the CUDA graph, if there is one, to make room for other work.
  void DropCudaGraph();

 private:
  void JoinGroups();
  void ExchangeRows();
  void SumTotals();
  void CountTargets();
  bool IsTrained(int entry) const;
  // Null if this rank has no samples in those rounds.
  std::unique_ptr<TileGroup> StartTileGroup(int round, int rounds) const;
  PassResult RunAsCudaGraph();
  TileContext ContextOf(int round) const;
  Values Bind(int round, const Tile& tile) const;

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
  bool needs_batch_rows_ = false;
  std::vector<std::vector<int>> total_nodes_;  // The nodes that compute each of the graph's totals.
  BatchLoss loss_;
  std::optional<CudaGraphRunner> cuda_graphs_;

  // The pass that is under way.
  Request request_;
  std::vector<Tile> tiles_;
  std::vector<int64_t> documents_;    // How many documents each of `tiles_` has.
  std::vector<int64_t> next_tokens_;  // The value of Argument::kNextTokens for each.
  at::Tensor tally_;
  int64_t batch_rows_ = 1;
  std::vector<at::Tensor> totals_;
  std::optional<Executor> executor_;
};

}  // namespace lockstep
