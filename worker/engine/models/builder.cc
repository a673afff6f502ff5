#include "worker/engine/models/builder.h"

#include <algorithm>

namespace lockstep {

Operand::Operand(const std::vector<Term>& terms) : argument(Argument::List({})) {
  for (const Term term : terms) argument.items.push_back(Argument::Of(term.id));
}

Builder::Builder(Model model, at::ScalarType dtype) : dtype_(dtype), model_(std::move(model)) {
  if (!model_.graph.nodes.empty()) BeginModule(model_.graph.nodes.back().module);
}

Term Builder::AddInput(Input input) { return {editor().AddInput(std::move(input))}; }

Term Builder::AddState(State state, InitialValue initial) {
  model_.initial.push_back(std::move(initial));
  return {editor().AddState(std::move(state))};
}

Term Builder::Parameter(const std::string& name, Ints shape, InitialValue initial) {
  return AddState({.name = name, .dtype = dtype_, .shape = std::move(shape)}, std::move(initial));
}

void Builder::Tie(Term parameter, const std::string& alias) {
  std::ranges::find(model_.graph.state, parameter.id, &State::value)->aliases.push_back(alias);
}

void Builder::KeepUnitRows(Term parameter) {
  std::ranges::find(model_.graph.state, parameter.id, &State::value)->has_unit_rows = true;
}

Term Builder::Buffer(const std::string& name, Ints shape, at::ScalarType dtype,
                     InitialValue initial, bool is_saved) {
  return AddState({.name = name,
                   .role = State::kWritten,
                   .dtype = dtype,
                   .shape = std::move(shape),
                   .requires_grad = false,
                   .is_saved = is_saved},
                  std::move(initial));
}

Term Builder::LeaveAutocast(Term x) {
  attributes_.follows_autocast = false;
  return Call("aten::to.dtype", {x, dtype_});
}

Term Builder::Constant(const std::string& name, const at::Tensor& values) {
  return AddState({.name = name,
                   .role = State::kConstant,
                   .dtype = values.scalar_type(),
                   .shape = values.sizes().vec(),
                   .requires_grad = false,
                   .is_saved = false},
                  ElementReader([values](int64_t first, int64_t count) {
                    return values.view(-1).narrow(0, first, count);
                  }));
}

void Builder::AddOutput(std::string_view name, Term value, std::vector<Bounds> shape) {
  TORCH_CHECK(graph().FindOutput(name) == nullptr, "the model already has an output ", name);
  model_.graph.outputs.push_back({std::string(name), value.id, std::move(shape)});
}

Term Builder::InputNamed(std::string_view name) const {
  const auto input = std::ranges::find(graph().inputs, name, &Input::name);
  TORCH_CHECK(input != graph().inputs.end(), "the model has no input ", name);
  return {input->value};
}

NamedOutput Builder::OutputNamed(std::string_view name) const {
  const NamedOutput* output = graph().FindOutput(name);
  TORCH_CHECK(output != nullptr, "the model has no output ", name);
  return *output;
}

void Builder::BeginUnit(const std::string& name) {
  editor().BeginUnit(name);
  BeginModule(name);
}

std::vector<Term> Builder::CallForList(int results, std::string_view op,
                                       const std::vector<Operand>& operands, NamedArguments named) {
  std::vector<Argument> arguments;
  arguments.reserve(operands.size());
  for (const Operand& operand : operands) arguments.push_back(operand.argument);
  std::vector<Term> terms;
  for (const ValueId id : editor().CallForList(results, op, std::move(arguments), std::move(named)))
    terms.push_back({id});
  return terms;
}

Model Builder::Finish(Term loss, std::optional<Term> count) {
  model_.graph.loss = loss.id;
  if (count) model_.graph.count = count->id;
  return FinishWithoutLoss();
}

Model Builder::FinishWithoutLoss() {
  FixRandomSites(model_.graph);
  return std::move(model_);
}

}  // namespace lockstep
