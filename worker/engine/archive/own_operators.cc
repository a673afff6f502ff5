#include "worker/engine/archive/own_operators.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/graph/editor.h"

namespace lockstep {
namespace {

// Returns the value of the graph's input with this name, or -1.
ValueId InputValue(const Graph& graph, std::string_view name) {
  const auto input = std::ranges::find(graph.inputs, name, &Input::name);
  return input == graph.inputs.end() ? -1 : input->value;
}

Argument TakeArgument(NamedArguments& arguments, const std::string& name) {
  const auto taken = arguments.extract(name);
  return taken ? taken.mapped() : Argument();
}

}  // namespace

absl::Status OwnOperators::UseCausalMask(const std::string& module, NamedArguments& arguments) {
  const Argument padding = TakeArgument(arguments, "attention_mask");
  const Argument positions = TakeArgument(arguments, "position_ids");
  const Argument window = TakeArgument(arguments, "window");
  const ValueId ids = InputValue(graph_, "input_ids");
  // The executor counts a micro-batch's documents from the inputs that have these names.
  if (ids < 0 || InputValue(graph_, "labels") < 0 ||
      padding.value != InputValue(graph_, "attention_mask") ||
      positions.value != InputValue(graph_, "position_ids")) {
    return BadInput(
        "it needs a model that takes input_ids and labels, and must get the model's own "
        "attention_mask and position_ids");
  }
  std::vector<ValueId>& mask = masks_[window.constant.toInt()];
  if (mask.empty()) {
    mask = GraphEditor(graph_, {.module = module})
               .CallForList(
                   2, "lockstep::causal_mask",
                   {Argument::Of(ids), padding, positions, window, {.kind = Argument::kDocuments}});
  }
  arguments["attn_mask"] = Argument::Of(mask[0]);
  arguments["borders"] = Argument::Of(mask[1]);
  arguments["window"] = window;
  return absl::OkStatus();
}

absl::StatusOr<Node> OwnOperators::Make(std::string_view name, NamedArguments arguments,
                                        const std::string& module) {
  if (name == "experts" || name == "batch_loads" || name == "gated_delta_rule")
    return MakeNode(absl::StrCat("lockstep::", name), {}, std::move(arguments));
  const bool is_causal = name == "attend_causally";
  if (!is_causal && name != "attend")
    return BadInput("this release has no such operator; upgrade Lockstep");
  if (is_causal) RETURN_IF_ERROR(UseCausalMask(module, arguments));
  arguments["is_causal"] = Argument::Constant(is_causal);
  arguments["enable_gqa"] = Argument::Constant(true);
  arguments["train"] = {.kind = Argument::kTraining};
  arguments["place"] = {.kind = Argument::kRandomKey};
  return MakeNode("lockstep::attention", {}, std::move(arguments));
}

}  // namespace lockstep
