#include "worker/engine/models/builder.h"

#include <algorithm>

namespace lockstep {

Operand::Operand(const std::vector<Term>& terms) : argument(Argument::List({})) {
  for (const Term term : terms) argument.items.push_back(Argument::Of(term.id));
}

Term Builder::AddInput(Input input) {
  input.value = model_.graph.NewValue();
  return {model_.graph.inputs.emplace_back(std::move(input)).value};
}

Term Builder::AddState(State state, InitialValue initial) {
  state.value = model_.graph.NewValue();
  model_.initial.push_back(std::move(initial));
  return {model_.graph.state.emplace_back(std::move(state)).value};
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
  follows_autocast_ = false;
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

void Builder::BeginUnit(const std::string& name) {
  const int next = static_cast<int>(model_.graph.nodes.size());
  model_.graph.units.push_back({name, next, next});
  module_ = name;
}

std::vector<Term> Builder::CallForList(int results, std::string_view op,
                                       const std::vector<Operand>& operands, NamedArguments named) {
  std::vector<Argument> arguments;
  arguments.reserve(operands.size());
  for (const Operand& operand : operands) arguments.push_back(operand.argument);
  Node& node =
      model_.graph.nodes.emplace_back(MakeNode(op, std::move(arguments), std::move(named)).value());
  node.module = module_;
  node.follows_autocast = follows_autocast_;
  ++model_.graph.units.back().end;
  std::vector<Term> terms(results);
  for (Term& term : terms) term.id = node.results.emplace_back(model_.graph.NewValue());
  return terms;
}

Model Builder::Finish(Term loss, std::optional<Term> count) {
  model_.graph.loss = loss.id;
  if (count) model_.graph.count = count->id;
  return std::move(model_);
}

}  // namespace lockstep
