#include "worker/engine/archive/nodes.h"

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "worker/engine/archive/admit.h"
#include "worker/engine/graph/editor.h"
#include "worker/engine/ops/arithmetic.h"

namespace lockstep {
namespace {

constexpr size_t kMaxNodes = 1'000'000;
constexpr std::string_view kBlockPrefix = "torch.ops.higher_order.";

// Maps each kind of list in the archive's schema to the kind of its items.
const std::map<std::string_view, std::string_view> kItemKinds = {
    {"as_tensors", "as_tensor"},
    {"as_optional_tensors", "as_optional_tensor"},
    {"as_ints", "as_int"},
    {"as_int_lists", "as_ints"},
    {"as_floats", "as_float"},
    {"as_bools", "as_bool"},
    {"as_strings", "as_string"},
    {"as_sym_ints", "as_sym_int"},
    {"as_sym_floats", "as_sym_float"},
    {"as_sym_bools", "as_sym_bool"}};

// JSON has no infinity, so it comes as a string.
double Float(const Json& value) {
  double number = 0;
  if (value.is_string() && absl::SimpleAtod(value.get<std::string>(), &number)) return number;
  return value;
}

// Collects the names that a node's outputs define, with lists spread out. An unused output has "".
void CollectNames(const Json& output, std::vector<std::string>& names) {
  if (output.is_array()) {
    for (const Json& item : output) CollectNames(item, names);
  } else if (output.is_string()) {
    names.push_back(output);
  } else if (output.is_object() && output.size() == 1) {
    CollectNames(output.front(), names);
  } else {
    names.emplace_back();
  }
}

std::vector<std::string> NamesOf(const Json& outputs) {
  std::vector<std::string> names;
  CollectNames(outputs, names);
  return names;
}

// The stack is "key,path,class" for each module, outermost first, joined by ";".
std::string ModuleOf(const Json& node) {
  const std::string stack = node.at("metadata").value("nn_module_stack", "");
  const std::vector<std::string> fields = absl::StrSplit(stack.substr(stack.rfind(';') + 1), ',');
  return fields.size() > 1 && !fields[1].starts_with("_empty_nn_module_stack") ? fields[1] : "";
}

// Whether the node's innermost module is a linear layer, which may be a subclass or GPT-2's Conv1D.
bool IsInLinearLayer(const Json& node) {
  const std::string stack = node.at("metadata").value("nn_module_stack", "");
  return stack.ends_with("Linear") || stack.ends_with(".Conv1D");
}

// Returns "FILE:LINE" of the innermost frame that is neither PyTorch's nor generated. A block with
// no such frame takes that of its first node.
std::string SourceOf(const Json& node) {
  const std::string trace = node.at("metadata").value("stack_trace", "");
  std::string source;
  for (const std::string_view frame : absl::StrSplit(trace, "File \"", absl::SkipWhitespace())) {
    const std::string_view file = frame.substr(0, frame.find('"'));
    if (absl::StrContains(file, "/torch/") || file.starts_with("<eval_with_key>")) continue;
    source = absl::StrReplaceAll(frame.substr(0, frame.find(", in ")), {{"\", line ", ":"}});
  }
  const Json::json_pointer first_node("/arg/as_graph/graph/nodes/0");
  for (const Json& input : node.at("inputs")) {
    if (source.empty() && input.contains(first_node)) source = SourceOf(input.at(first_node));
  }
  return source.substr(0, 500);
}

std::string Where(const Json& node) {
  const std::string source = SourceOf(node);
  return absl::StrCat(absl::StripPrefix(node.at("target").get<std::string>(), "torch.ops."),
                      source.empty() ? "" : " (" + source + ")");
}

}  // namespace

absl::StatusOr<Argument> NodeReader::ReadArgument(const Json& argument, const Scope& scope) const {
  if (!argument.is_object() || argument.size() != 1) return BadInput("an argument is damaged");
  return ReadKind(argument.begin().key(), argument.front(), scope);
}

absl::StatusOr<Argument> NodeReader::ReadKind(std::string_view kind, const Json& value,
                                              const Scope& scope) const {
  if (const auto list = kItemKinds.find(kind); list != kItemKinds.end()) {
    Argument items = Argument::List({});
    for (const Json& item : value) {
      ASSIGN_OR_RETURN(items.items.emplace_back(), ReadKind(list->second, item, scope));
    }
    return items;
  }
  if (kind == "as_tensor" || kind == "as_name") {
    const std::string name = kind == "as_name" ? value : value.at("name");
    if (!scope.contains(name)) return BadInput("it reads ", name, ", which nothing defines");
    return scope.at(name);
  }
  if (kind.starts_with("as_sym_") || kind == "as_optional_tensor")
    return ReadArgument(value, scope);
  if (kind == "as_device") return Argument{.kind = Argument::kDevice};
  if (kind == "as_none") return Argument::Constant({});
  if (kind == "as_int") return Argument::Constant(value.get<int64_t>());
  if (kind == "as_bool") return Argument::Constant(value.get<bool>());
  if (kind == "as_float") return Argument::Constant(Float(value));
  if (kind == "as_string") return Argument::Constant(value.get<std::string>());
  if (kind == "as_complex") {
    return Argument::Constant(
        c10::complex<double>(Float(value.at("real")), Float(value.at("imag"))));
  }
  if (kind == "as_scalar_type") {
    ASSIGN_OR_RETURN(const c10::ScalarType type, ReadScalarType(value));
    return Argument::Constant(precision_(type));
  }
  constexpr int kStrided = 7;
  if (kind == "as_layout" && value == kStrided) return Argument::Constant(c10::kStrided);
  if (kind == "as_memory_format") {
    using enum c10::MemoryFormat;
    return Argument::Constant(
        std::array{Contiguous, ChannelsLast, ChannelsLast3d, Preserve}.at(value.get<size_t>() - 1));
  }
  return BadInput("it has an argument of the kind ", kind, ", which cannot be loaded");
}

absl::StatusOr<Node> NodeReader::ReadCall(const Json& node, const Scope& scope) {
  const std::string target = node.at("target");
  std::string_view name = target;
  const bool is_own = absl::ConsumePrefix(&name, "torch.ops.lockstep.");
  const bool is_operator = is_own || absl::ConsumePrefix(&name, "torch.ops.aten.");
  if (!is_operator &&
      (ArithmeticOperands(name) == 0 || ArithmeticOperands(name) != node.at("inputs").size())) {
    return BadInput("only PyTorch's own aten operators can be loaded; write this step with those");
  }
  std::vector<Argument> operands;
  NamedArguments named;
  for (const Json& input : node.at("inputs")) {
    Argument& argument = is_operator ? named[input.at("name")] : operands.emplace_back();
    ASSIGN_OR_RETURN(argument, ReadArgument(input.at("arg"), scope));
  }
  if (!is_operator)
    return MakeNode("lockstep::arithmetic", {Argument::Constant(target), Argument::List(operands)});
  absl::ConsumeSuffix(&name, ".default");
  if (is_own) return own_operators_.Make(name, std::move(named), ModuleOf(node));
  return MakeNode(absl::StrCat("aten::", name), {}, std::move(named));
}

// A block's arguments are its settings, its graph, and then the graph's inputs.
absl::Status NodeReader::ReadBlock(const Json& node, Scope& scope, Modes modes) {
  const std::string name = node.at("target").get<std::string>().substr(kBlockPrefix.size());
  const Json& inputs = node.at("inputs");
  size_t next = 1;
  if (name == "wrap_with_set_grad_enabled") {
    modes.records_gradient = inputs.at(0).at("arg").at("as_bool");
  } else if (name == "wrap_with_autocast" && inputs.at(2).at("arg").at("as_bool") == false) {
    next = 4;
    modes.follows_autocast = !suspends_autocast_;
    if (!suspends_autocast_) model_.unsuspended_block = Where(node);
  } else {
    return BadInput(Where(node),
                    name == "wrap_with_autocast"
                        ? ": a block with autocast cannot be loaded; export without it, and set "
                          "the job's `precision`"
                        : ": control flow and other higher-order operators cannot be loaded; "
                          "use torch.where or a plain loop");
  }
  const Json& block = inputs.at(next++).at("arg").at("as_graph").at("graph");
  Scope inner;
  for (const std::string& input : NamesOf(block.at("inputs"))) {
    ASSIGN_OR_RETURN(inner[input], ReadArgument(inputs.at(next++).at("arg"), scope));
  }
  ASSIGN_OR_RETURN(const std::vector<Argument> outputs, Read(block, std::move(inner), modes));
  const std::vector<std::string> names = NamesOf(node.at("outputs"));
  for (size_t i = 0; i < names.size() && i < outputs.size(); ++i) scope[names[i]] = outputs[i];
  return absl::OkStatus();
}

// The trace accepts class indices of any integer type, but the kernels take only int64.
void NodeReader::WidenTargets(Node& node) {
  if (!node.op.Is(OperatorTraits::Kind::kClassLoss)) return;
  Argument& target = *FindArgument(node, "target");
  const RecordedShapes::Shape* recorded = shapes_.Find(target.value);
  if (recorded == nullptr || (recorded->dtype != at::kInt && recorded->dtype != at::kShort)) return;
  RecordedShapes::Shape wide = *recorded;
  wide.dtype = at::kLong;
  target = GraphEditor(graph_, NodeAttributes::Of(node))
               .Call("aten::to.dtype", {target, Argument::Constant(at::kLong)});
  shapes_.Record(target.value, std::move(wide));
}

absl::StatusOr<std::vector<Argument>> NodeReader::Read(const Json& source, Scope scope,
                                                       Modes modes) {
  const Json& tensors = source.at("tensor_values");
  for (const Json& entry : source.at("nodes")) {
    if (graph_.nodes.size() > kMaxNodes) return BadInput("it has more than ", kMaxNodes, " nodes");
    if (entry.at("target").get<std::string>().starts_with(kBlockPrefix)) {
      RETURN_IF_ERROR(ReadBlock(entry, scope, modes));
      continue;
    }
    ASSIGN_OR_RETURN(Node node, Within(Where(entry), ReadCall(entry, scope)));
    node.records_gradient = modes.records_gradient;
    node.follows_autocast = modes.follows_autocast;
    node.module = ModuleOf(entry);
    node.source = SourceOf(entry);
    if (IsInLinearLayer(entry)) linear_layers_.insert(node.module);
    for (const std::string& name :
         NamesOf(node.op.schema().returns().empty() ? Json::array() : entry.at("outputs"))) {
      const ValueId value = node.results.emplace_back(graph_.NewValue());
      scope[name] = Argument::Of(value);
      if (tensors.contains(name))
        RETURN_IF_ERROR(RecordShape(value, tensors[name], precision_, shapes_));
    }
    WidenTargets(node);
    RETURN_IF_ERROR(Admit(std::move(node), graph_));
  }
  std::vector<Argument> outputs;
  for (const Json& output : source.at("outputs")) {
    ASSIGN_OR_RETURN(outputs.emplace_back(), ReadArgument(output, scope));
  }
  return outputs;
}

}  // namespace lockstep
