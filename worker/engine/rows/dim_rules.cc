// The row rules of operators that work along some dims, and treat the indices of the others alike.
#include <algorithm>
#include <cmath>

#include "worker/engine/ops/dims.h"
#include "worker/engine/ops/experts/experts.h"
#include "worker/engine/rows/rule.h"

namespace lockstep {
namespace {

// A layer's own tensors have dims that mean something else than those of its input.
bool IsLayerTensor(const RowContext& context, const RowOperand& operand) {
  const std::string& name = context.NameOf(operand);
  return name == "weight" || name == "bias" || name.starts_with("running_") ||
         name.ends_with("_ih") || name.ends_with("_hh") ||
         (context.node.op.Is(OperatorTraits::Kind::kExperts) && operand.argument >= kExpertsUp);
}

// The operator keeps the dims for which `is_kept` holds, counted as the broadcast operands' dims.
RowEffect Keeping(const RowContext& context, const std::function<bool(int64_t dim)>& is_kept) {
  RowContext inputs = context;
  std::erase_if(inputs.operands, std::bind_front(IsLayerTensor, context));
  const RowRoute broadcast = BroadcastRoute(inputs);
  return FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
    const int64_t place = broadcast(operand, dim);
    return !IsLayerTensor(context, operand) && is_kept(place) ? place : kBlockedDim;
  });
}

// The size of one pass through all rows along an operand's dim of rows.
int64_t PassOf(const RowContext& context, const RowOperand& operand) {
  return context.example.Size(operand.value, operand.role.rows.dim) /
         std::max<int64_t>(operand.role.rows.repeats, 1);
}

// Tensors that are joined along their rows, such as two views of a batch, add up their passes.
RowEffect JoinedPasses(const RowContext& context, int64_t dim) {
  RowLayout rows = {dim, 0};
  for (const RowOperand& operand : context.operands) {
    const RowLayout& own = operand.role.rows;
    if (!operand.has_rows() || own.dim != dim || own.is_selected() || operand.role.positions ||
        PassOf(context, operand) != PassOf(context, context.operands[0]))
      return {};
    rows.repeats += std::max<int64_t>(own.repeats, 1);
  }
  return {RowEffect::kKeeps, rows};
}

// Whether a slice's start or end lies between two passes in a batch of any size.
bool LiesBetweenPasses(const RowContext& context, const Argument& bound, int64_t pass) {
  constexpr int64_t kEndless = int64_t{1} << 62;
  if (bound.kind == Argument::kValue) {
    const RowRole& role = context.roles[bound.value];
    return role.is_proportional && role.example &&
           std::fmod(*role.example, static_cast<double>(pass)) == 0;
  }
  const int64_t index = bound.constant.isInt() ? bound.constant.toInt() : 0;
  return index == 0 || index >= kEndless || (context.example.is_fixed && index % pass == 0);
}

// A part of the rows' dim has all rows if it consists of whole passes.
RowEffect PartOfPasses(const RowContext& context, const RowOperand& x) {
  const int64_t pass = PassOf(context, x);
  if (pass <= 0) return {};
  const RowLayout& rows = x.role.rows;
  const int64_t size = context.example.Size(context.result(), rows.dim);
  for (const char* name : {"start", "end"}) {
    const Argument* bound = FindArgument(context.node, name);
    if (bound != nullptr && !LiesBetweenPasses(context, *bound, pass)) return {};
  }
  const auto is_as_long = [&](ValueId result) {
    return context.example.Size(result, rows.dim) == size;
  };
  if (SettingAt(context.node, "step", 0).value_or(1) != 1 || size == 0 || size % pass != 0 ||
      !std::ranges::all_of(context.node.results, is_as_long))
    return {};
  if (size == context.example.Size(x.value, rows.dim)) {
    RowContext plain = context;
    plain.operands[0].role.positions.reset();
    RowEffect effect = FollowRoute(plain, BroadcastRoute(plain));
    effect.positions = x.role.positions;
    return effect;
  }
  if (rows.is_selected() || x.role.positions || BaseName(context.node).starts_with("slice_"))
    return {};
  return {RowEffect::kKeeps, {rows.dim, size / pass}};
}

RowEffect AlongNamedDims(RowContext context) {
  const std::string_view name = BaseName(context.node);
  const RowRoute broadcast = BroadcastRoute(context);
  const int64_t dims = broadcast({}, 0);
  const std::set<int64_t> working = NamedDims(context.node, dims);
  const RowOperand& first = *std::ranges::find_if(context.operands, &RowOperand::has_rows);
  const bool cuts = name.starts_with("slice") || name.find("split") != std::string_view::npos ||
                    name.ends_with("chunk");
  if (working.contains(broadcast(first, first.role.rows.dim))) {
    if (name == "cat" || name.starts_with("concat"))
      return JoinedPasses(context, first.role.rows.dim);
    if (cuts && first.argument == 0) return PartOfPasses(context, first);
  } else if (context.takes_row_size && name != "slice_backward") {
    return {};
  }
  std::optional<RowPositions> positions;
  if (name == "slice" || name == "select") positions.swap(context.operands[0].role.positions);
  const bool adds = name == "sum" || name == "mean";
  const bool removes = context.ResultDims() < dims;
  RowEffect effect = FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
    dim = broadcast(operand, dim);
    if (working.contains(dim)) return adds ? SummedDim(dim) : kBlockedDim;
    return removes ? dim - std::distance(working.begin(), working.lower_bound(dim)) : dim;
  });
  if (effect.kind == RowEffect::kSums && name == "mean") effect.kind = RowEffect::kAverages;
  effect.positions = positions;
  return effect;
}

// The result has the shape of the index, whose elements pick along one dim of the first argument.
RowEffect Gathered(const RowContext& context) {
  const std::set<int64_t> working = NamedDims(context.node, context.operands.at(0).dims);
  return FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
    return operand.argument == 0 && working.contains(dim) ? kBlockedDim : dim;
  });
}

// The list `pad` has two numbers for each dim, from the last dim on.
RowEffect Padded(const RowContext& context) {
  const Argument& pad = ArgumentNamed(context.node, "pad");
  const std::optional<std::vector<int64_t>> amounts = ConstantInts(&pad);
  const int64_t dims = context.operands.at(0).dims;
  return Keeping(context, [&](int64_t dim) {
    const auto at = static_cast<size_t>(2 * (dims - 1 - dim));
    if (!amounts) return at >= pad.items.size();
    return at >= amounts->size() || (amounts->at(at) == 0 && amounts->at(at + 1) == 0);
  });
}

bool UpdatesRunningStatistics(const Node& node) {
  const Argument* flag = FindArgument(node, "use_input_stats");
  return flag != nullptr && flag->kind == Argument::kTraining;
}

}  // namespace

RowEffect EffectAlongDims(const RowContext& context, RowRule rule) {
  const int64_t dims = context.operands.at(0).dims;
  switch (rule) {
    case RowRule::kFirstDim:
      if (UpdatesRunningStatistics(context.node)) return {};
      return FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
        return dim == 0 && !IsLayerTensor(context, operand) ? 0 : kBlockedDim;
      });
    case RowRule::kLastDims: {
      const int64_t kept = *NormalisedDims(context.node, dims).begin();
      return Keeping(context, [&](int64_t dim) { return dim < kept; });
    }
    case RowRule::kLastTwoDims:
      return FollowRoute(context, [&](const RowOperand&, int64_t dim) {
        return dim < dims - 2 ? dim : kBlockedDim;
      });
    case RowRule::kGather:
      return Gathered(context);
    case RowRule::kPadding:
      return Padded(context);
    case RowRule::kBatchNorm: {
      // Whether batch norm sees all rows is a setting of the job, so here it counts as keeping
      // them.
      RowEffect effect = Keeping(context, [](int64_t dim) { return dim != 1; });
      effect.later_dim = RowPlace::kNowhere;
      return effect;
    }
    default:
      return AlongNamedDims(context);
  }
}

}  // namespace lockstep
