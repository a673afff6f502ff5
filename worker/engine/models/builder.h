#pragma once

#include <concepts>
#include <string>
#include <vector>

#include "worker/engine/graph/editor.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// A value of the graph that is being built.
struct Term {
  ValueId id = -1;
};

// Lets a builder's calls take terms, constants and lists alike.
// NOLINTBEGIN(google-explicit-constructor)
struct Operand {
  Operand(Term term) : argument(Argument::Of(term.id)) {}
  Operand(Argument::Kind kind) : argument({.kind = kind}) {}
  Operand(const std::vector<Term>& terms);
  template <std::convertible_to<c10::IValue> Constant>
  Operand(const Constant& constant) : argument(Argument::Constant(constant)) {}

  Argument argument;
};
// NOLINTEND(google-explicit-constructor)

using Ints = std::vector<int64_t>;

// Writes a model's graph in the order in which it runs, together with the initial values of its
// tensors. A call that fits no operator's schema throws.
class Builder {
 public:
  // Starts an empty model whose floats have `dtype`.
  explicit Builder(at::ScalarType dtype) : dtype_(dtype) {}
  // Goes on from the end of `model`, in its last unit and module, for example to add a loss.
  Builder(Model model, at::ScalarType dtype);

  at::ScalarType dtype() const { return dtype_; }
  const Graph& graph() const { return model_.graph; }

  Term AddInput(Input input);
  Term Parameter(const std::string& name, Ints shape, InitialValue initial);
  // Gives a parameter a second name.
  void Tie(Term parameter, const std::string& alias);
  // Makes each row of a parameter return to length 1 after every update.
  void KeepUnitRows(Term parameter);
  // Adds a buffer that calls may write.
  Term Buffer(const std::string& name, Ints shape, at::ScalarType dtype, InitialValue initial,
              bool is_saved = true);
  // Adds a buffer that nothing writes, and that exports leave out.
  Term Constant(const std::string& name, const at::Tensor& values);

  // Names a result of the model. `shape` has the sizes that each of its dims may have.
  void AddOutput(std::string_view name, Term value, std::vector<Bounds> shape = {});
  // These look up an input or an output by its name, and throw if there is none.
  Term InputNamed(std::string_view name) const;
  NamedOutput OutputNamed(std::string_view name) const;

  // Puts the calls that follow into a new unit, and into the module of the same name.
  void BeginUnit(const std::string& name);
  // Puts the calls that follow into another module within the current unit.
  void BeginModule(const std::string& path) { attributes_.module = path; }
  // Turns autocast off for the calls that follow, and returns `x` in the dtype of the model's
  // floats.
  Term LeaveAutocast(Term x);

  // Appends a call of an operator such as "aten::add.Tensor", and returns its result.
  Term Call(std::string_view op, const std::vector<Operand>& operands, NamedArguments named = {}) {
    return CallForList(1, op, operands, std::move(named))[0];
  }
  // Like Call, for an operator with several results.
  std::vector<Term> CallForList(int results, std::string_view op,
                                const std::vector<Operand>& operands, NamedArguments named = {});

  // Returns the model, ready to train. With a `count`, the loss is a sum over that many targets.
  // Without one, it is the micro-batch's mean. The builder must not be used afterwards.
  Model Finish(Term loss, std::optional<Term> count = {});
  // Returns a model that ends in its named outputs, to which a loss must still be added.
  Model FinishWithoutLoss();

 private:
  GraphEditor editor() { return GraphEditor(model_.graph, attributes_); }
  Term AddState(State state, InitialValue initial);

  at::ScalarType dtype_;
  Model model_;
  NodeAttributes attributes_;
};

}  // namespace lockstep
