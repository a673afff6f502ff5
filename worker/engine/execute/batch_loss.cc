#include "worker/engine/execute/batch_loss.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <set>

#include "worker/engine/comm/timed_scope.h"

namespace lockstep {
namespace {

// Nodes that read no float, no total and no model tensor give the same result on every device.
bool ReadOnlyIntegerInputs(const Graph& graph, const std::vector<int>& nodes) {
  std::set<ValueId> barred;
  for (const State& state : graph.state) barred.insert(state.value);
  for (const Input& input : graph.inputs) {
    if (c10::isFloatingType(input.dtype)) barred.insert(input.value);
  }
  return std::ranges::none_of(nodes, [&](int node) {
    return graph.nodes[node].op.Is(OperatorTraits::Kind::kTotal) ||
           std::ranges::any_of(ValuesOf(graph.nodes[node]),
                               [&](ValueId id) { return barred.contains(id); });
  });
}

}  // namespace

BatchLoss::BatchLoss(const RankLayout& layout) : layout_(layout) {
  if (const std::optional<ValueId> count = layout.whole.count)
    count_nodes_ = DataOnlySlice(layout.whole, *count).value();
  counts_on_host_ = ReadOnlyIntegerInputs(layout.whole, count_nodes_);
}

double BatchLoss::CountTargets(Tile tile, TileContext context, const BindTile& bind) const {
  const std::optional<ValueId> count = layout_.whole.count;
  if (!count || tile.rows == 0) return static_cast<double>(tile.rows);
  const TimedScope timed(kData, "count the targets");
  if (counts_on_host_ && !tile.on_host.empty()) {
    tile.inputs = tile.on_host;
    context.device = at::kCPU;
  }
  return ComputeFromInputs(layout_.whole, count_nodes_, *count, std::move(tile), context, bind)
      .item<double>();
}

// Here and in End, one rank has each micro-batch's number and the others have 0. A sum of those as
// integers gives every rank the number's exact bits.
void BatchLoss::Begin(const std::vector<Tile>& tiles, const std::vector<double>& counts) {
  std::vector<int64_t> bits(layout_.deal.tiles);
  for (size_t round = 0; round < counts.size() && layout_.owns_tiles(); ++round)
    bits[layout_.own_tiles[round]] = std::bit_cast<int64_t>(counts[round]);
  layout_.mesh.world().SumIntegers(bits);
  std::vector<double> all(bits.size());
  std::ranges::transform(bits, all.begin(), std::bit_cast<double, int64_t>);
  count_ = SumOverTiles(all.data());
  factors_.clear();
  // The loss of a graph with a count is a sum. Without one it is the mean over the rows.
  for (const Tile& tile : tiles)
    factors_.push_back(layout_.whole.count ? 1 : static_cast<double>(tile.rows));
}

void BatchLoss::End(const std::map<int, at::Tensor>& losses) {
  terms_ =
      at::zeros({layout_.deal.tiles}, at::TensorOptions(at::kDouble).device(layout_.mesh.device()));
  for (const auto& [round, loss] : losses) {
    if (layout_.owns_tiles())
      terms_[layout_.own_tiles[round]].copy_(loss.reshape({})).mul_(factors_[round]);
  }
  layout_.mesh.world().AllReduce(terms_.view(at::kLong)).Wait();
}

Loss BatchLoss::Read() const {
  if (!has_targets()) return {};
  return {SumOverTiles(Communicator::ToHost(terms_).const_data_ptr<double>()), count_};
}

std::pair<Loss, double> BatchLoss::ReadWith(const at::Tensor& number) const {
  if (!has_targets()) return {{}, number.item<double>()};
  const at::Tensor both = Communicator::ToHost(at::cat({number.view(1), terms_}));
  const double* numbers = both.const_data_ptr<double>();
  return {{SumOverTiles(numbers + 1), count_}, numbers[0]};
}

double BatchLoss::SumOverTiles(const double* terms) const {
  TreeSum<double> sum(layout_.deal.tiles);
  for (int tile = 0; tile < layout_.deal.tiles; ++tile) sum.Add(tile, terms[tile]);
  return sum.Take()[0].sum;
}

}  // namespace lockstep
