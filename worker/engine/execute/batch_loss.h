#pragma once

#include <map>
#include <utility>
#include <vector>

#include "worker/engine/execute/data_only.h"

namespace lockstep {

// A mean loss over all micro-batches, as a fraction.
struct Loss {
  double sum = 0;
  double count = 0;

  double mean() const { return count == 0 ? 0 : sum / count; }
};

// Makes one mean loss of the losses of a batch's micro-batches, with the same bits on every rank.
// The mean's denominator is counted from the inputs before the first forward, so that each
// micro-batch can run its backward as soon as its own forward has ended.
class BatchLoss {
 public:
  // `layout` must outlive this.
  explicit BatchLoss(const RankLayout& layout);

  // What a micro-batch adds to the denominator: the graph's count if it has one, and else its rows.
  double CountTargets(Tile tile, TileContext context, const BindTile& bind) const;

  // Starts a batch. `counts` holds CountTargets of each of this rank's `tiles`. Collective.
  void Begin(const std::vector<Tile>& tiles, const std::vector<double>& counts);
  // Whether anything in the batch counts towards the loss.
  bool has_targets() const { return count_ != 0; }
  double count() const { return count_; }
  // The derivative of the mean by the loss of this rank's micro-batch in `round`.
  double WeightOf(int round) const { return factors_[round] / count_; }
  // Takes the losses of this rank's micro-batches, by round. Collective; it does not wait for a
  // GPU.
  void End(const std::map<int, at::Tensor>& losses);

  // Both wait for the device, once. The second also reads `number`, an fp64 scalar on the device.
  Loss Read() const;
  std::pair<Loss, double> ReadWith(const at::Tensor& number) const;

 private:
  double SumOverTiles(const double* terms) const;

  const RankLayout& layout_;
  std::vector<int> count_nodes_;
  bool counts_on_host_ = false;
  double count_ = 0;
  // By round, what turns a micro-batch's loss into its term of the numerator.
  std::vector<double> factors_;
  at::Tensor terms_;  // Of all micro-batches, on the device.
};

}  // namespace lockstep
