// The row rules of matrix products, attention, embeddings and recurrent layers.
#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "worker/engine/rows/rule.h"

namespace lockstep {
namespace {

// A bias would be added once in each micro-batch's part of a sum over the rows.
RowEffect UnlessBiased(const RowContext& context, const RowEffect& effect) {
  return effect.kind == RowEffect::kSums && context.operands.size() > 2 ? RowEffect() : effect;
}

RowEffect LinearMap(const RowContext& context) {
  const int64_t dims = context.ResultDims();
  return UnlessBiased(context, FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
                        if (operand.argument == 2) return dim + dims - operand.dims;
                        if (dim == operand.dims - 1) return SummedDim(0);
                        return operand.argument == 0 ? dim : dims - 1;
                      }));
}

// The last two operands are the factors, as in matmul. One before them is added to the product.
RowEffect MatrixProduct(const RowContext& context) {
  const RowOperand& left = context.operands.at(context.operands.size() - 2);
  const RowOperand& right = context.operands.back();
  const std::string_view name = BaseName(context.node);
  if (name == "outer") {
    return FollowRoute(
        context, [](const RowOperand& operand, int64_t) { return operand.argument == 0 ? 0 : 1; });
  }
  const bool is_distance = name == "cdist";
  const int64_t stacked = std::max({left.dims, right.dims, int64_t{2}}) - 2;
  const auto route = [&](const RowOperand& operand, int64_t dim) {
    const int64_t from_end = operand.dims - 1 - dim;
    if (operand.argument < left.argument) return context.ResultDims() - 1 - from_end;
    if (from_end > 1) return stacked + 1 - from_end;
    const bool is_left = operand.argument == left.argument;
    if (is_distance && from_end == 0) return kBlockedDim;
    const int64_t summed = is_left || is_distance || operand.dims == 1 ? 0 : 1;
    if (from_end == summed) return SummedDim(0);
    return is_left || left.dims == 1 ? stacked : stacked + 1;
  };
  return UnlessBiased(context, FollowRoute(context, route));
}

// Spells out the ellipsis in a term of an equation, with a character of its own for each dim. The
// characters count from the right, as those dims are broadcast.
std::string WithoutEllipsis(const std::string& term, int64_t dims) {
  std::string spelt;
  for (int64_t left = dims - (std::ssize(term) - 3); left > 0; --left)
    spelt += static_cast<char>(left);
  return absl::StrReplaceAll(term, {{"...", spelt}});
}

RowEffect Einsum(const RowContext& context) {
  const std::string equation =
      absl::StrReplaceAll(context.node.arguments[0].constant.toStringRef(), {{" ", ""}});
  const std::vector<std::string> sides = absl::StrSplit(equation, "->");
  const std::vector<std::string> terms = absl::StrSplit(sides[0], ',');
  std::string output = sides.size() > 1 ? sides[1] : "...";
  for (char letter = 'A'; sides.size() == 1 && letter <= 'z'; ++letter) {
    if (std::ranges::count(sides[0], letter) == 1) output += letter;
  }
  output = WithoutEllipsis(output, context.ResultDims());
  return FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
    const char label =
        WithoutEllipsis(terms.at(&operand - context.operands.data()), operand.dims).at(dim);
    const size_t place = output.find(label);
    return place == std::string::npos ? SummedDim(label) : static_cast<int64_t>(place);
  });
}

// The gradient of such a table is divided by how often each index occurs in the whole input.
bool ScalesByFrequency(const Node& node) {
  return node.records_gradient && ArgumentNamed(node, "scale_grad_by_freq").constant == true;
}

// Each bag starts at one of the `offsets` into the flat list of indices.
RowEffect EmbeddingBags(RowContext context) {
  const RowOperand& indices = context.operands.at(1);
  const std::optional<RowPositions> offsets =
      std::exchange(context.operands.at(2).role.positions, {});
  if (ScalesByFrequency(context.node) || !offsets || indices.role.rows.is_selected() ||
      offsets->extent != context.example.Size(indices.value, 0))
    return {};
  return FollowRoute(context, [](const RowOperand& operand, int64_t dim) {
    return operand.argument == 0 ? kBlockedDim : dim;
  });
}

// Queries are independent of one another, unless their positions decide which keys they see.
RowEffect Attending(const RowContext& context) {
  const bool is_causal = ArgumentNamed(context.node, "is_causal").constant == true;
  const RowRoute broadcast = BroadcastRoute(context);
  return FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
    const bool has_queries = operand.argument != 1 && operand.argument != 2 && !is_causal;
    return dim < operand.dims - (has_queries ? 1 : 2) ? broadcast(operand, dim) : kBlockedDim;
  });
}

// The hidden states have their rows along dim 1 whatever `batch_first` says.
RowEffect Recurring(const RowContext& context) {
  const Argument* batch_first = FindArgument(context.node, "batch_first");
  if (batch_first == nullptr) return {RowEffect::kUnknown};
  const int64_t rows = batch_first->constant == true ? 0 : 1;
  RowEffect effect = FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
    return operand.argument < 2 && dim == (operand.argument == 0 ? rows : 1) ? rows : kBlockedDim;
  });
  effect.later_dim = 1;
  return effect;
}

}  // namespace

RowEffect EffectOfProduct(const RowContext& context, RowRule rule) {
  switch (rule) {
    case RowRule::kLinear:
      return LinearMap(context);
    case RowRule::kEinsum:
      return Einsum(context);
    case RowRule::kEmbedding:
      if (ScalesByFrequency(context.node)) return {};
      return FollowRoute(context, [](const RowOperand& operand, int64_t dim) {
        return operand.argument == 0 ? kBlockedDim : dim;
      });
    case RowRule::kEmbeddingBag:
      return EmbeddingBags(context);
    case RowRule::kAttention:
      return Attending(context);
    case RowRule::kRecurrent:
      return Recurring(context);
    default:
      return MatrixProduct(context);
  }
}

}  // namespace lockstep
