#include "worker/engine/graph/call.h"

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "worker/engine/graph/autocast.h"
#include "worker/engine/ops/operators.h"

namespace lockstep {
namespace {

class Autocast {
 public:
  Autocast(c10::DeviceType device, std::optional<c10::ScalarType> dtype) : device_(device) {
    if (!dtype) return;
    // A cached cast would be one autograd value for several micro-batches.
    at::autocast::set_autocast_cache_enabled(false);
    at::autocast::set_autocast_dtype(device, *dtype);
    at::autocast::set_autocast_enabled(device, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { at::autocast::set_autocast_enabled(device_, false); }

 private:
  c10::DeviceType device_;
};

const c10::TypePtr& WithoutOptional(const c10::TypePtr& type) {
  return type->kind() == c10::OptionalType::Kind ? type->containedTypes()[0] : type;
}

// Converts a value to the declared type, as a call from Python does.
c10::IValue Coerce(const c10::IValue& value, const c10::TypePtr& declared) {
  const c10::TypeKind kind = WithoutOptional(declared)->kind();
  if (kind == c10::TensorType::Kind && value.isScalar()) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (kind == c10::FloatType::Kind && value.isScalar()) return value.toScalar().toDouble();
  if (kind == c10::IntType::Kind && value.isBool()) return int64_t{value.toBool() ? 1 : 0};
  return value;
}

c10::IValue Resolve(const Node& node, const Argument& argument, const c10::TypePtr& type, int site,
                    const TileContext& context, const Values& values) {
  switch (argument.kind) {
    case Argument::kConstant:
      return Coerce(argument.constant, type);
    case Argument::kValue:
      return Coerce(values[argument.value], type);
    case Argument::kDevice:
      return context.device;
    case Argument::kTraining:
      return context.training;
    case Argument::kStep:
      return context.step;
    case Argument::kFirstRow:
      return context.first_row;
    case Argument::kDocuments:
      return context.documents;
    case Argument::kNextTokens:
      return context.next_tokens;
    case Argument::kRows:
      return context.rows;
    case Argument::kBatchRows:
      return context.batch_rows;
    case Argument::kTotal:
      return context.totals[argument.constant.toInt()];
    case Argument::kRandomKey: {
      std::vector<int64_t> place =
          RandomPlace(context.seed, context.step, context.first_row, context.rows,
                      argument.constant.isNone() ? std::vector<int64_t>{site}
                                                 : argument.constant.toIntVector());
      PlaceTokens(context.slices[kSpatialCut], place);
      PlaceRows(node.rows.dim, node.rows.repeats, context.batch_rows, place);
      return place;
    }
    case Argument::kSizeOfSlice:
    case Argument::kSizeOfWhole: {
      const Slices& slices = context.slices[kSpatialCut];
      const int64_t own = slices.TokensOf(static_cast<int>(argument.constant.toInt()));
      const int64_t size = Resolve(node, argument.items[0], type, site, context, values).toInt();
      if (size < 0) return size;
      return argument.kind == Argument::kSizeOfSlice ? size / slices.tokens * own
                                                     : size / own * slices.tokens;
    }
    case Argument::kList:
      break;
  }
  const c10::TypePtr& item_type =
      WithoutOptional(type)->expectRef<c10::ListType>().getElementType();
  c10::impl::GenericList list(item_type);
  for (const Argument& item : argument.items) {
    list.push_back(Resolve(node, item, item_type, site, context, values));
  }
  return list;
}

// An operator that puts floats into a tensor wants them in that tensor's dtype. Autocast may have
// narrowed either of the two, and not the same one on CPU and on CUDA.
void MatchDestination(torch::jit::Stack& stack) {
  if (!stack[0].toTensor().is_floating_point()) return;
  for (c10::IValue& source : std::span(stack).subspan(1)) {
    if (source.isTensor() && source.toTensor().defined() && source.toTensor().is_floating_point())
      source = source.toTensor().to(stack[0].toTensor().scalar_type());
  }
}

// We cast the first argument, so that products can share the copy, and autocast casts the others.
// But the CPU's autocast misses some operators that CUDA's covers, such as aten::convolution.
void Narrow(const Node& node, at::ScalarType dtype, torch::jit::Stack& stack) {
  const auto is_fp32 = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().scalar_type() == at::kFloat;
  };
  if (is_fp32(stack[0])) stack[0] = SharedCast(stack[0].toTensor(), dtype);
  if (node.op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) ||
      !node.op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA))
    return;
  for (c10::IValue& value : stack) {
    if (is_fp32(value)) value = value.toTensor().to(dtype);
  }
}

bool NeedsFp32OnCuda(const Node& node) {
  if (const std::optional<bool> is_needed = node.op.traits().cuda.needs_fp32) return *is_needed;
  return node.op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) &&
         !node.op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA);
}

void CallInFp32(const Node& node, torch::jit::Stack& stack) {
  for (c10::IValue& value : stack) {
    if (value.isTensor() && value.toTensor().defined() &&
        c10::isReducedFloatingType(value.toTensor().scalar_type()))
      value = value.toTensor().to(at::kFloat);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  node.op.callBoxed(stack);
}

// cuDNN's recurrent layers want all weights in one buffer of their own, and turn bf16 into fp16.
void CallWithoutCudnn(const Node& node, torch::jit::Stack& stack) {
  at::globalContext().setUserEnabledCuDNN(false);
  const absl::Cleanup restore = [] { at::globalContext().setUserEnabledCuDNN(true); };
  node.op.callBoxed(stack);
}

// GatherTiles joins blocks along dim 0, so the rows are brought there and back.
std::vector<at::Tensor> GatherRows(const Node& node, std::span<const TileValues> tiles,
                                   std::vector<at::Tensor> blocks) {
  const int64_t dim = node.arguments[1].constant.toInt();
  const int64_t repeats = node.arguments[2].constant.toInt();
  for (size_t i = 0; i < blocks.size(); ++i)
    blocks[i] = blocks[i].unflatten(dim, {repeats, tiles[i].context.rows, -1}).movedim(dim + 1, 0);
  blocks = GatherTiles(*tiles[0].context.tiles, /*group_size=*/0, /*by_rows=*/true, blocks);
  for (at::Tensor& block : blocks)
    block = block.movedim(0, dim + 1).contiguous().flatten(dim, dim + 2);
  return blocks;
}

}  // namespace

void Call(const Node& node, int site, const TileContext& context, Values& values) {
  const std::vector<c10::Argument>& declared = node.op.schema().arguments();
  torch::jit::Stack stack;
  stack.reserve(declared.size());
  for (size_t i = 0; i < declared.size(); ++i) {
    stack.push_back(Resolve(node, node.arguments[i], declared[i].type(), site, context, values));
  }
  const OperatorTraits& traits = node.op.traits();
  if (context.autocast && traits.autocast == OperatorTraits::Autocast::kMatchesDestination)
    MatchDestination(stack);
  if (context.autocast && NarrowsArguments(node)) Narrow(node, *context.autocast, stack);
  if (traits.kind == OperatorTraits::Kind::kMove) {
    stack[0] = Apply(node.move, context.slices[node.axis], stack[0].toTensorVector());
  } else if (traits.kind == OperatorTraits::Kind::kExperts) {
    RunExperts(context.experts, stack);
  } else if (traits.kind == OperatorTraits::Kind::kBatchLoads) {
    RunBatchLoads(context.batch_loads, stack);
  } else if (traits.kind == OperatorTraits::Kind::kRoutingNote) {
    if (context.routing != nullptr) context.routing->Note(stack, context.first_row, context.rows);
  } else if (context.device.is_cuda() && traits.cuda.avoids_cudnn) {
    CallWithoutCudnn(node, stack);
  } else if (context.device.is_cuda() && context.autocast && NeedsFp32OnCuda(node)) {
    CallInFp32(node, stack);
  } else {
    node.op.callBoxed(stack);
  }

  size_t count = 0;
  const auto store = [&](const c10::IValue& result) {
    if (count < node.results.size()) values[node.results[count]] = result;
    ++count;
  };
  for (const c10::IValue& result : stack) {
    if (!result.isList()) {
      store(result);
      continue;
    }
    for (const c10::IValue& item : result.toListRef()) store(item);
  }
  TORCH_CHECK(count >= node.results.size(), "it gave ", count, " results, not ",
              node.results.size());
}

void RunNode(const Graph& graph, int index, const TileContext& context, Values& values) {
  const Node& node = graph.nodes[index];
  if (node.is_eval_only && context.training) return;
  const c10::AutoGradMode mode((context.training || graph.differentiates) && node.records_gradient);
  const Autocast autocast(context.device.type(),
                          node.follows_autocast ? context.autocast : std::nullopt);
  try {
    Call(node, index, context, values);
  } catch (const c10::OutOfMemoryError& error) {
    C10_THROW_ERROR(OutOfMemoryError,
                    absl::StrCat(Describe(node), ": ", error.what_without_backtrace()));
  } catch (const c10::Error& error) {
    throw std::runtime_error(absl::StrCat(Describe(node), ": ", error.what_without_backtrace()));
  }
}

void RunWholeBatch(const Graph& graph, TileContext context, Values& values) {
  std::vector<at::Tensor> totals;
  context.batch_rows = context.rows;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    // A total's node follows the one that computes the micro-batch's part of it.
    if (graph.nodes[index].op.Is(OperatorTraits::Kind::kTotal)) {
      const auto number = graph.nodes[index].arguments[0].constant.toInt();
      totals.resize(graph.totals.size());
      totals[number] = values[graph.totals[number]].toTensor();
      context.totals = totals;
    }
    RunNode(graph, index, context, values);
  }
}

void RunNode(const Graph& graph, int index, std::span<TileValues> tiles) {
  const Node& node = graph.nodes[index];
  const TileContext& first = tiles[0].context;
  const bool gathers_rows = node.op.Is(OperatorTraits::Kind::kGatherRows);
  if (gathers_rows ? first.rows == first.batch_rows : !first.training || !CouplesTiles(node)) {
    for (TileValues& tile : tiles) RunNode(graph, index, tile.context, tile.values);
    return;
  }
  std::vector<at::Tensor> blocks;
  for (const TileValues& tile : tiles)
    blocks.push_back(tile.values[node.arguments[0].value].toTensor());
  const c10::AutoGradMode mode(first.training && node.records_gradient);
  blocks = gathers_rows
               ? GatherRows(node, tiles, std::move(blocks))
               : GatherTiles(*first.tiles, static_cast<int>(node.arguments[1].constant.toInt()),
                             node.arguments[2].constant.toBool(), blocks);
  for (size_t i = 0; i < tiles.size(); ++i) tiles[i].values[node.results[0]] = blocks[i];
}

}  // namespace lockstep
