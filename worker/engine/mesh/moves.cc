#include "worker/engine/mesh/moves.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "worker/engine/mesh/ordered_scatter.h"

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;

at::Tensor Copy(const at::Tensor& tensor) { return tensor.clone(at::MemoryFormat::Contiguous); }

// An ordered reduce-scatter and then an all-gather. 16-bit terms are added in fp32.
at::Tensor Reduce(const Slices& slices, const Tensors& terms) {
  Communicator& group = *slices.group;
  TreeSum<at::Tensor> own(slices.count);
  const at::ScalarType dtype = terms[0].scalar_type();
  for (int i = 0; i < std::ssize(terms); ++i) {
    own.Add(slices.own().begin + i,
            terms[i]
                .to(c10::isReducedFloatingType(dtype) ? at::kFloat : dtype, /*non_blocking=*/false,
                    /*copy=*/true, at::MemoryFormat::Contiguous)
                .contiguous());
  }
  const auto held = own.Take();
  const at::Tensor total = held[0].sum.view(-1);
  OrderedScatter::Layout layout = {slices.count, {}, total.numel(), total.options()};
  for (int member = 0; member < group.size(); ++member) layout.held.push_back(slices.Of(member));
  const Tensors chunks = total.tensor_split(group.size());
  const at::Tensor& mine = chunks[group.rank()];
  mine.copy_(OrderedScatter(group, layout, held).Total());
  // The backend's all-gather uses a ring, but needs chunks of one size.
  (total.numel() % group.size() == 0 ? group.AllGather(total)
                                     : group.AllToAll(chunks, Tensors(group.size(), mine)))
      .Wait();
  return held[0].sum.to(dtype);
}

// Returns a view of some slices of a whole tensor, in which the parts form a dim of their own.
at::Tensor Within(const at::Tensor& whole, const Cut& cut, TileRange slices) {
  return whole.unflatten(cut.dim, {cut.parts, cut.borders.back()})
      .slice(cut.dim + 1, cut.borders[slices.begin], cut.borders[slices.end]);
}

Tensors Split(const Cut& cut, const Slices& slices, const at::Tensor& whole) {
  TORCH_CHECK(whole.size(cut.dim) == cut.size(), "dim ", cut.dim, " of ", whole.sizes(),
              " was cut as one of size ", cut.size());
  Tensors pieces;
  for (int slice = slices.own().begin; slice < slices.own().end; ++slice) {
    pieces.push_back(Copy(Within(whole, cut, {slice, slice + 1})).flatten(cut.dim, cut.dim + 1));
  }
  return pieces;
}

at::Tensor Gather(const Cut& cut, const Slices& slices, const Tensors& pieces) {
  Communicator& group = *slices.group;
  std::vector<int64_t> shape = pieces[0].sizes().vec();
  shape[cut.dim] = cut.size();
  at::Tensor whole = at::empty(shape, pieces[0].options());
  for (int i = 0, slice = slices.own().begin; i < std::ssize(pieces); ++i, ++slice) {
    const at::Tensor place = Within(whole, cut, {slice, slice + 1});
    place.copy_(pieces[i].reshape(place.sizes()));
  }
  Tensors blocks;
  for (int member = 0; member < group.size(); ++member)
    blocks.push_back(Within(whole, cut, slices.Of(member)).contiguous());
  group.AllToAll(blocks, Tensors(group.size(), blocks[group.rank()])).Wait();
  for (int member = 0; member < group.size(); ++member) {
    if (member != group.rank()) Within(whole, cut, slices.Of(member)).copy_(blocks[member]);
  }
  return whole;
}

// Neither cut may have several parts.
Tensors Recut(const Move& move, const Slices& slices, const Tensors& pieces) {
  Communicator& group = *slices.group;
  const Cut& from = move.cut;
  const Cut& to = move.target;
  const TileRange own = slices.own();
  const at::Tensor joined = pieces.size() == 1 ? pieces[0] : at::cat(pieces, from.dim);
  Tensors send;
  Tensors receive;
  for (int member = 0; member < group.size(); ++member) {
    const TileRange theirs = slices.Of(member);
    const at::Tensor block = joined.slice(to.dim, to.borders[theirs.begin], to.borders[theirs.end]);
    std::vector<int64_t> shape = joined.sizes().vec();
    shape[from.dim] = from.borders[theirs.end] - from.borders[theirs.begin];
    shape[to.dim] = to.borders[own.end] - to.borders[own.begin];
    send.push_back(member == group.rank() ? block : block.contiguous());
    receive.push_back(member == group.rank() ? block : joined.new_empty(shape));
  }
  group.AllToAll(receive, send).Wait();
  Tensors results;
  for (int slice = own.begin; slice < own.end; ++slice) {
    Tensors blocks;
    for (const at::Tensor& block : receive)
      blocks.push_back(
          block.narrow(to.dim, to.borders[slice] - to.borders[own.begin], to.Length(slice)));
    results.push_back(at::cat(blocks, from.dim).contiguous());
  }
  return results;
}

// Passes each slice's edge to the next slice, or with a `step` of -1 to the one before. A slice
// that has no such neighbour gets `fill`.
Tensors Shift(const Move& move, const Slices& slices, Tensors edges, int step, double fill) {
  Communicator& group = *slices.group;
  const auto neighbour = [&](int distance) -> std::optional<int> {
    const int member = group.rank() + distance;
    if (!move.is_circular && (member < 0 || member >= group.size())) return std::nullopt;
    return (member + group.size()) % group.size();
  };
  std::rotate(edges.begin(), step > 0 ? edges.end() - 1 : edges.begin() + 1, edges.end());
  at::Tensor& crossing = step > 0 ? edges.front() : edges.back();
  if (group.size() == 1 && move.is_circular) return edges;
  Tensors send(group.size());
  Tensors receive(group.size());
  if (const std::optional<int> target = neighbour(step)) send[*target] = crossing.contiguous();
  crossing = at::full_like(crossing, fill, {}, at::MemoryFormat::Contiguous);
  if (const std::optional<int> source = neighbour(-step)) receive[*source] = crossing;
  group.AllToAll(receive, send).Wait();
  return edges;
}

// Returns, for each slice, the last indices of the slice before it and the first of the one after.
std::pair<Tensors, Tensors> SwapEdges(const Move& move, const Slices& slices, const Tensors& pieces,
                                      double fill) {
  const auto edges = [&](int64_t start) {
    Tensors parts;
    for (const at::Tensor& piece : pieces)
      parts.push_back(piece.narrow(move.cut.dim, start, move.cut.overlap));
    return parts;
  };
  Tensors before = Shift(move, slices, edges(-move.cut.overlap), 1, fill);
  return {std::move(before), Shift(move, slices, edges(0), -1, fill)};
}

Tensors Extend(const Move& move, const Slices& slices, Tensors pieces) {
  const auto [before, after] = SwapEdges(move, slices, pieces, move.fill);
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i] = at::cat({before[i], pieces[i], after[i]}, move.cut.dim).contiguous();
  }
  return pieces;
}

Tensors FoldHalos(const Move& move, const Slices& slices, Tensors pieces) {
  const auto [before, after] = SwapEdges(move, slices, pieces, 0);
  const int64_t dim = move.cut.dim;
  const int64_t halo = move.cut.overlap;
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i] = Copy(pieces[i].slice(dim, halo, -halo));
    pieces[i].narrow(dim, 0, halo).add_(before[i]);
    pieces[i].narrow(dim, -halo, halo).add_(after[i]);
  }
  return pieces;
}

Tensors Compute(const Move& move, const Slices& slices, const Tensors& inputs) {
  const c10::NoGradGuard no_history;
  switch (move.kind) {
    case Move::kFanOut:
      return Tensors(slices.own().size(), inputs[0]);
    case Move::kReduce:
      return {Reduce(slices, inputs)};
    case Move::kSplit:
      return Split(move.cut, slices, inputs[0]);
    case Move::kGather:
      return {Gather(move.cut, slices, inputs)};
    case Move::kRecut:
      return Recut(move, slices, inputs);
    case Move::kExtend:
      return Extend(move, slices, inputs);
    default:
      return FoldHalos(move, slices, inputs);
  }
}

// Replaces a cut of tokens by the one that it stands for in this micro-batch.
Move ForTokens(Move move, const Slices& slices, const at::Tensor& input) {
  for (Cut* cut : {&move.cut, &move.target}) {
    if (!cut->is_of_tokens) continue;
    const bool is_whole = move.kind == Move::kSplit || cut == &move.target;
    *cut = Cut::Evenly(cut->dim, slices.tokens, slices.count);
    cut->parts =
        input.size(cut->dim) / (is_whole ? slices.tokens : cut->Length(slices.own().begin));
  }
  return move;
}

class MoveBackward final : public torch::autograd::Node {
 public:
  MoveBackward(Move move, Slices slices) : move_(std::move(move)), slices_(slices) {}

 private:
  Tensors apply(Tensors&& gradients) override {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = input_metadata(i).zeros_like();
    }
    return Apply(move_.Adjoint(), slices_, gradients);
  }

  Move move_;
  Slices slices_;
};

}  // namespace

Cut Cut::Evenly(int64_t dim, int64_t size, int slices, int64_t parts) {
  Cut cut = {.dim = dim, .parts = parts};
  for (int slice = 0; slice <= slices; ++slice)
    cut.borders.push_back(PartStart(size / parts, slices, slice));
  return cut;
}

Stripe Cut::StripeOf(int slice, int64_t inner) const {
  return {borders.back() * inner, borders[slice] * inner, Length(slice) / parts * inner};
}

Move Move::Adjoint() const {
  if (kind == kRecut) return {.kind = kRecut, .cut = target, .target = cut};
  constexpr std::array kAdjoints = {kReduce, kFanOut, kGather, kSplit, kFold, kExtend};
  return {kAdjoints[kind], cut, is_circular, 0};
}

Tensors Apply(const Move& move, const Slices& slices, const Tensors& inputs) {
  Tensors outputs = Compute(ForTokens(move, slices, inputs[0]), slices, inputs);
  // Autograd must not see an output as a view of an input, so each loses its history and its base.
  for (at::Tensor& output : outputs) output = output.variable_data();
  if (torch::autograd::compute_requires_grad(inputs)) {
    const std::shared_ptr<torch::autograd::Node> node(new MoveBackward(move, slices),
                                                      torch::autograd::deleteNode);
    node->set_next_edges(torch::autograd::collect_next_edges(inputs));
    torch::autograd::set_history(outputs, node);
  }
  return outputs;
}

}  // namespace lockstep
