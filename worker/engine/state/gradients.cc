#include "worker/engine/state/gradients.h"

#include <algorithm>

#include "worker/engine/mesh/axes.h"

namespace lockstep {

void Gradients::Add(const std::map<int, at::Tensor>& shards, const std::set<int>& reached,
                    double loss_scale) {
  const RankLayout& layout = state_.layout();
  std::vector<int64_t> stages_reached(has_gradient_.size());
  for (const int entry : reached) stages_reached[layout.IndexOf(entry)] = 1;
  // Only ranks in different pipeline stages can have reached different parameters.
  layout.mesh.group(kPipelineAxis).SumIntegers(stages_reached);
  for (size_t index = 0; index < has_gradient_.size(); ++index) {
    if (stages_reached[index] > 0) has_gradient_[index] = true;
  }
  const Parameters& parameters = state_.parameters();
  for (const auto& [bucket, shard] : shards) {
    if (loss_scale != 1) shard.mul_(1 / loss_scale);
    for (const Bucket::Member& member : parameters.buckets()[bucket].members) {
      if (stages_reached[layout.IndexOf(member.parameter)] == 0) continue;
      const DistributedTensor gradient = parameters.Flat(member.parameter, shard);
      const auto [sum, is_first] = by_entry_.emplace(member.parameter, gradient);
      if (!is_first) sum->second.local().add_(gradient.local());
    }
  }
}

void Gradients::Clear() {
  by_entry_.clear();
  unreduced_.clear();
  has_gradient_.assign(has_gradient_.size(), false);
}

bool Gradients::empty() const {
  return by_entry_.empty() && std::ranges::all_of(unreduced_, [](const auto& of_unit) {
           return of_unit.second.empty();
         });
}

std::map<int, Share> Gradients::Shares() const {
  std::map<int, Share> shares;
  for (int index = 0; index < std::ssize(has_gradient_); ++index) {
    if (Has(index))
      shares[index] = state_.ShareOf(index, [&](int entry) { return by_entry_.at(entry); });
  }
  return shares;
}

}  // namespace lockstep
