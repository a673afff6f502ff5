#include "worker/engine/graph/call.h"

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "worker/engine/graph/autocast.h"
#include "worker/engine/graph/operators.h"

namespace lockstep {
namespace {

class Autocast {
 public:
  Autocast(c10::DeviceType device, std::optional<c10::ScalarType> dtype) : device_(device) {
    if (!dtype) return;
    // A cached cast would be one autograd value for several tiles.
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

// The conversions that Python's calls make.
c10::IValue Coerce(const c10::IValue& value, const c10::TypePtr& declared) {
  const c10::TypeKind kind = WithoutOptional(declared)->kind();
  if (kind == c10::TensorType::Kind && value.isScalar()) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (kind == c10::FloatType::Kind && value.isScalar()) return value.toScalar().toDouble();
  if (kind == c10::IntType::Kind && value.isBool()) return int64_t{value.toBool() ? 1 : 0};
  return value;
}

c10::IValue Resolve(const Argument& argument, const c10::TypePtr& type, int site,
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
    case Argument::kRandomKey:
      return RandomPlace(context.seed, context.step, context.first_row, context.rows,
                         argument.constant.isNone() ? std::vector<int64_t>{site}
                                                    : argument.constant.toIntVector());
    case Argument::kList:
      break;
  }
  const c10::TypePtr& item_type =
      WithoutOptional(type)->expectRef<c10::ListType>().getElementType();
  c10::impl::GenericList list(item_type);
  for (const Argument& item : argument.items) {
    list.push_back(Resolve(item, item_type, site, context, values));
  }
  return list;
}

// These write floats into a tensor, and want them in its dtype. Autocast may have narrowed either
// of the two, and on CPU and CUDA not the same.
void MatchSource(const Node& node, torch::jit::Stack& stack) {
  static const std::set<std::string_view> kWriters = {"index_add",      "index_copy", "index_put",
                                                      "masked_scatter", "scatter",    "scatter_add",
                                                      "scatter_reduce"};
  if (!kWriters.contains(BaseName(node)) || !stack[0].toTensor().is_floating_point()) return;
  for (c10::IValue& source : std::span(stack).subspan(1)) {
    if (source.isTensor() && source.toTensor().defined() && source.toTensor().is_floating_point())
      source = source.toTensor().to(stack[0].toTensor().scalar_type());
  }
}

// The CPU's autocast runs these in fp32. CUDA's leaves them to fail on 16 bits, or forbids them.
bool NeedsFp32OnCuda(const Node& node) {
  static const std::set<std::string_view> kFineAsTheyAre = {
      "adaptive_avg_pool3d", "adaptive_max_pool3d", "avg_pool3d", "cat",
      "index_copy",          "max_pool3d",          "stack"};
  const std::string_view name = BaseName(node);
  return name == "binary_cross_entropy" ||
         (node.op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) &&
          !node.op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA) &&
          !kFineAsTheyAre.contains(name) && name.find("_pad") == std::string_view::npos);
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

}  // namespace

void Call(const Node& node, int site, const TileContext& context, Values& values) {
  const std::vector<c10::Argument>& declared = node.op.schema().arguments();
  torch::jit::Stack stack;
  stack.reserve(declared.size());
  for (size_t i = 0; i < declared.size(); ++i) {
    stack.push_back(Resolve(node.arguments[i], declared[i].type(), site, context, values));
  }
  static const std::set<std::string_view> kRecurrent = {"gru", "lstm", "rnn_relu", "rnn_tanh"};
  if (context.autocast) MatchSource(node, stack);
  if (context.autocast && NarrowsArguments(node) && stack[0].toTensor().scalar_type() == at::kFloat)
    stack[0] = SharedCast(stack[0].toTensor(), *context.autocast);
  if (node.op.schema().name() == "lockstep::move") {
    stack[0] = Apply(node.move, context.slices[node.axis], stack[0].toTensorVector());
  } else if (context.device.is_cuda() && kRecurrent.contains(BaseName(node))) {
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

absl::StatusOr<Node> MakeNode(std::string_view name, std::vector<Argument> positional,
                              NamedArguments named) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, absl::MaxSplits('.', 1));
  const std::optional<c10::OperatorHandle> op =
      c10::Dispatcher::singleton().findSchema({parts.first, parts.second});
  if (!op) return BadInput("LibTorch has no operator ", name);
  Node node = {.op = *op, .arguments = std::move(positional)};
  const std::vector<c10::Argument>& declared = op->schema().arguments();
  if (node.arguments.size() > declared.size()) return BadInput(name, " has too many arguments");
  for (const c10::Argument& wanted : std::span(declared).subspan(node.arguments.size())) {
    if (auto given = named.extract(wanted.name())) {
      node.arguments.push_back(std::move(given.mapped()));
    } else if (const std::optional<c10::IValue>& usual = wanted.default_value()) {
      node.arguments.push_back(Argument::Constant(*usual));
    } else {
      return BadInput(name, " lacks its argument ", wanted.name());
    }
  }
  if (!named.empty()) return BadInput(name, " has no argument ", named.begin()->first);
  return node;
}

const Argument* FindArgument(const Node& node, std::string_view name) {
  const std::optional<int> index = node.op.schema().argumentIndexWithName(name);
  return index ? &node.arguments[*index] : nullptr;
}

Argument* FindArgument(Node& node, std::string_view name) {
  return const_cast<Argument*>(FindArgument(std::as_const(node), name));
}

bool DrawsInTraining(const Node& node) {
  if (FindArgument(node, "place") == nullptr) return false;
  const Argument* chance = FindArgument(node, BaseName(node) == "attention" ? "dropout_p" : "p");
  const Argument* mode = FindArgument(node, "train");
  const auto is_zero = [](const Argument* argument) {
    return argument != nullptr && argument->kind == Argument::kConstant &&
           argument->constant.toScalar().toDouble() == 0;
  };
  return !is_zero(chance) && !is_zero(mode);
}

void RunNode(const Graph& graph, int index, const TileContext& context, Values& values) {
  const Node& node = graph.nodes[index];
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

void RunNode(const Graph& graph, int index, std::span<TileValues> tiles) {
  const Node& node = graph.nodes[index];
  if (!tiles[0].context.training || !CouplesTiles(node)) {
    for (TileValues& tile : tiles) RunNode(graph, index, tile.context, tile.values);
    return;
  }
  std::vector<at::Tensor> blocks;
  for (const TileValues& tile : tiles)
    blocks.push_back(tile.values[node.arguments[0].value].toTensor());
  const c10::AutoGradMode mode(node.records_gradient);
  blocks =
      GatherTiles(*tiles[0].context.tiles, static_cast<int>(node.arguments[1].constant.toInt()),
                  node.arguments[2].constant.toBool(), blocks);
  for (size_t i = 0; i < tiles.size(); ++i) tiles[i].values[node.results[0]] = blocks[i];
}

}  // namespace lockstep
