#include "worker/engine/mesh/tiles.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <map>

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;

class Gathering final : public torch::autograd::Node {
 public:
  Gathering(DataTiles tiles, int group_size, bool by_rows, const at::Tensor& block)
      : tiles_(std::move(tiles)),
        own_(tiles_.deal.TilesOf(tiles_.group->rank())),
        group_size_(group_size > 0 ? group_size : tiles_.deal.tiles),
        by_rows_(by_rows),
        shape_(block.sizes().vec()),
        options_(block.options()) {}

  Tensors Forward(const Tensors& blocks) const {
    Tensors results;
    for (const Tensors& arrivals :
         Exchange([&](size_t own, int) { return blocks[own]; }, /*is_forward=*/true))
      results.push_back(at::cat(arrivals));
    return results;
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "an all-gather over micro-batches has no second derivative");
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = input_metadata(i).zeros_like();
    }
    const auto slice = [&](size_t own, int other) {
      int64_t start = 0;
      for (int tile = other / group_size_ * group_size_; tile < other; ++tile)
        start += Length(tile);
      return gradients[own].narrow(0, start, Length(other));
    };
    Tensors results;
    for (const Tensors& terms : Exchange(slice, /*is_forward=*/false)) {
      TreeSum<at::Tensor> sum(static_cast<int>(terms.size()));
      for (int i = 0; i < std::ssize(terms); ++i) sum.Add(i, terms[i]);
      results.push_back(sum.Take()[0].sum.clone());
    }
    return results;
  }

  int64_t Length(int tile) const { return by_rows_ ? tiles_.rows[tile] : shape_[0]; }
  bool AreGrouped(int one, int other) const { return one / group_size_ == other / group_size_; }

  // Sends `message(own, other)` from each own tile to each tile of its group, and returns what each
  // own tile got, in the group's order. A message has the shape of its sender's block in forward,
  // and of its receiver's in backward.
  std::vector<Tensors> Exchange(const std::function<at::Tensor(size_t, int)>& message,
                                bool is_forward) const {
    Communicator& group = *tiles_.group;
    const int64_t row = c10::multiply_integers(shape_.begin() + 1, shape_.end());
    Tensors send(group.size());
    Tensors receive(group.size());
    std::map<std::pair<size_t, int>, at::Tensor> arrivals;
    for (int peer = 0; peer < group.size(); ++peer) {
      std::vector<std::pair<size_t, int>> pairs;
      Tensors outgoing;
      for (size_t own = 0; own < own_.size(); ++own) {
        for (const int other : tiles_.deal.TilesOf(peer)) {
          if (!AreGrouped(own_[own], other)) continue;
          pairs.emplace_back(own, other);
          outgoing.push_back(message(own, other).reshape(-1));
        }
      }
      if (pairs.empty()) continue;
      // The peer sends in the order of its own tiles.
      std::ranges::stable_sort(pairs, {}, [](const auto& pair) { return pair.second; });
      std::vector<int64_t> lengths;
      for (const auto& [own, other] : pairs)
        lengths.push_back(Length(is_forward ? other : own_[own]) * row);
      send[peer] = at::cat(outgoing);
      receive[peer] =
          peer == group.rank() ? send[peer] : at::empty({c10::sum_integers(lengths)}, options_);
      const Tensors parts = receive[peer].split_with_sizes(lengths);
      for (size_t i = 0; i < pairs.size(); ++i) arrivals[pairs[i]] = parts[i];
    }
    group.AllToAll(receive, send).Wait();

    std::vector<int64_t> shape = shape_;
    shape[0] = -1;
    std::vector<Tensors> by_tile(own_.size());
    for (const auto& [pair, values] : arrivals) by_tile[pair.first].push_back(values.view(shape));
    return by_tile;
  }

  DataTiles tiles_;
  std::vector<int> own_;
  int group_size_;
  bool by_rows_;
  std::vector<int64_t> shape_;
  at::TensorOptions options_;
};

}  // namespace

Tensors GatherTiles(const DataTiles& tiles, int group_size, bool by_rows, const Tensors& blocks) {
  const std::shared_ptr<Gathering> node(new Gathering(tiles, group_size, by_rows, blocks[0]),
                                        torch::autograd::deleteNode);
  Tensors plain;
  for (const at::Tensor& block : blocks) plain.push_back(block.detach());
  Tensors results = node->Forward(plain);
  if (torch::autograd::compute_requires_grad(blocks)) {
    node->set_next_edges(torch::autograd::collect_next_edges(blocks));
    torch::autograd::set_history(results, node);
  }
  return results;
}

}  // namespace lockstep
