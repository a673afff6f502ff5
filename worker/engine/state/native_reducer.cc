#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <map>

#include "worker/engine/mesh/axes.h"
#include "worker/engine/state/reducer.h"

namespace lockstep {
namespace {

class NativeReducer final : public Reducer {
 public:
  explicit NativeReducer(const ReducerSetting& setting)
      : setting_(setting), shards_gradients_(setting.deal.reduction_group_size() > 1) {}

  void ReduceScatter(int round, int unit, const GradientSource& gradient) override {
    const int64_t elements = setting_.elements;
    auto& [term, transfer] = arrivals_[{round, unit}];
    const at::Tensor whole =
        gradient ? gradient(0, 0, elements) : at::zeros({elements}, setting_.options);
    const Deal& deal = setting_.deal;
    const size_t subtrees =
        SubtreesOf(deal.TilesIn(setting_.mesh.rank(), round), deal.tiles).size();
    for (size_t subtree = 1; subtree < subtrees; ++subtree)
      whole.add_(gradient(subtree, 0, elements));
    term =
        shards_gradients_ ? at::empty({elements / setting_.deal.shard}, setting_.options) : whole;
    if (shards_gradients_) transfer = setting_.mesh.group(kShardAxis).ReduceScatter(term, whole);
  }

  void Accumulate(int round, int unit) override {
    auto [term, transfer] = std::move(arrivals_.extract({round, unit}).mapped());
    transfer.Wait();
    sum_ = sum_.defined() ? sum_.add_(term) : term;
  }

  void ReduceAcrossGroups() override {
    const Mesh& mesh = setting_.mesh;
    all_reduce_ = (shards_gradients_ ? mesh.group(kReplicateAxis) : mesh.world()).AllReduce(sum_);
  }

  void AllGatherTotal() override {
    all_reduce_.Wait();
    setting_.stages.AllReduce(sum_).Wait();
    const Communicator& shards = setting_.mesh.group(kShardAxis);
    if (!shards_gradients_ && shards.size() > 1)
      sum_ = sum_.view({shards.size(), -1})[shards.rank()].clone();
  }

  at::Tensor Finish() override { return sum_; }

 private:
  ReducerSetting setting_;
  bool shards_gradients_;
  std::map<std::pair<int, int>, std::pair<at::Tensor, Transfer>> arrivals_;
  at::Tensor sum_;
  Transfer all_reduce_;
};

}  // namespace

std::unique_ptr<Reducer> MakeNativeReducer(const ReducerSetting& setting) {
  return std::make_unique<NativeReducer>(setting);
}

}  // namespace lockstep
