#pragma once

#include <concepts>
#include <string>
#include <vector>

#include "worker/engine/graph/call.h"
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

// Writes a model's graph in the order in which it runs. A wrong call is our bug, and throws.
class Builder {
 public:
  // `dtype` is that of the model's floats.
  explicit Builder(at::ScalarType dtype) : dtype_(dtype) {}

  at::ScalarType dtype() const { return dtype_; }

  Term AddInput(Input input);
  Term Parameter(const std::string& name, Ints shape, InitialValue initial);
  // Gives a parameter a second name.
  void Tie(Term parameter, const std::string& alias);
  // Makes each row of a parameter return to length 1 after every update.
  void KeepUnitRows(Term parameter);
  // A buffer that calls write.
  Term Buffer(const std::string& name, Ints shape, at::ScalarType dtype, InitialValue initial,
              bool is_saved = true);
  // A buffer that exports leave out.
  Term Constant(const std::string& name, const at::Tensor& values);

  // The calls that follow belong to this unit, or to this module within it.
  void BeginUnit(const std::string& name);
  void BeginModule(const std::string& path) { module_ = path; }
  // The calls that follow run in the type of the model's floats, to which this casts `x`.
  Term LeaveAutocast(Term x);

  Term Call(std::string_view op, const std::vector<Operand>& operands, NamedArguments named = {}) {
    return CallForList(1, op, operands, std::move(named))[0];
  }
  std::vector<Term> CallForList(int results, std::string_view op,
                                const std::vector<Operand>& operands, NamedArguments named = {});

  // Without a count, the loss is a tile's mean.
  Model Finish(Term loss, std::optional<Term> count = {});

 private:
  Term AddState(State state, InitialValue initial);

  at::ScalarType dtype_;
  Model model_;
  std::string module_;
  bool follows_autocast_ = true;
};

}  // namespace lockstep
