#include "worker/engine/execute/data_only.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>

namespace lockstep {

at::Tensor ComputeFromInputs(const Graph& graph, const std::vector<int>& nodes, ValueId value,
                             Tile tile, const TileContext& context, const BindTile& bind) {
  // The nodes may write to an input, which the forward must find as it was.
  for (at::Tensor& input : tile.inputs) {
    if (input.defined()) input = input.clone();
  }
  Values values = bind(tile);
  for (const int node : nodes) RunNode(graph, node, context, values);
  return values[value].toTensor();
}

at::Tensor SumOverBatch(const RankLayout& layout, const std::vector<int64_t>& rows,
                        const std::vector<at::Tensor>& parts) {
  const auto any = std::ranges::find_if(parts, &at::Tensor::defined);
  std::array<int64_t, 1> elements = {any == parts.end() ? 0 : any->numel()};
  // A rank whose micro-batches are all empty learns the size from the first one that has rows.
  if (std::ranges::count(rows, 0) > 0) {
    const auto first = std::ranges::find_if(rows, std::identity()) - rows.begin();
    if (!layout.owns_tiles() || std::ranges::count(layout.own_tiles, first) == 0) elements[0] = 0;
    layout.mesh.world().SumIntegers(elements);
  }
  // One rank has each micro-batch's part and the others have 0. A sum of those as integers gives
  // every rank the part's exact bits.
  const at::Tensor all = at::zeros({layout.deal.tiles, elements[0]},
                                   at::TensorOptions(at::kDouble).device(layout.mesh.device()));
  for (size_t round = 0; round < parts.size() && layout.owns_tiles(); ++round) {
    if (parts[round].defined()) all[layout.own_tiles[round]].copy_(parts[round].reshape(-1));
  }
  layout.mesh.world().AllReduce(all.view(-1).view(at::kLong)).Wait();
  TreeSum<at::Tensor> sum(layout.deal.tiles);
  for (int tile = 0; tile < layout.deal.tiles; ++tile) sum.Add(tile, all[tile]);
  return sum.Take()[0].sum;
}

}  // namespace lockstep
