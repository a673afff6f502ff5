#include "worker/engine/models/losses/supervised.h"

#include <ATen/core/Reduction.h>

namespace lockstep {
namespace {

// `op` is a cross-entropy. Returns its sum, and the number of targets.
std::pair<Term, Term> SumAndCount(Builder& b, std::string_view op, Term logits, Term labels) {
  const Term sum =
      b.Call(op, {logits, labels, c10::IValue(), int64_t{at::Reduction::Sum}, kIgnoredLabel});
  return {sum, b.Call("aten::sum", {b.Call("aten::ne.Scalar", {labels, kIgnoredLabel})})};
}

}  // namespace

Model FinishWithSupervisedLoss(Builder& b, const v1::Loss& spec) {
  const NamedOutput prediction = b.OutputNamed(kPredictionOutput);
  const NamedOutput* watched = b.graph().FindOutput(kWatchedInputOutput);
  const bool differentiates = watched != nullptr;
  const Term x = {prediction.value};
  b.BeginModule("loss");
  Term loss;
  std::optional<Term> count;
  if (spec.has_mse()) {
    const Term target = b.AddInput({.name = "target",
                                    .dtype = b.dtype(),
                                    .shape = std::vector<Bounds>(prediction.shape.size())});
    loss = b.Call("aten::mse_loss", {x, target});
  } else {
    const Term labels = b.AddInput({.name = "target",
                                    .shape = std::vector<Bounds>(prediction.shape.size() - 1),
                                    .elements = {0, prediction.shape[1].most - 1},
                                    .is_label = true});
    std::tie(loss, count) = SumAndCount(b, "aten::cross_entropy_loss", x, labels);
  }
  if (differentiates) {
    const Term slope =
        b.Call("lockstep::grad", {b.Call("aten::sum", {x}), std::vector{Term{watched->value}}});
    Term penalty = b.Call("aten::mean", {b.Call("aten::mul.Tensor", {slope, slope})});
    if (count) penalty = b.Call("aten::mul.Tensor", {penalty, *count});
    loss = b.Call("aten::add.Tensor", {loss, penalty, spec.gradient_penalty()});
  }
  Model model = b.Finish(loss, count);
  model.graph.differentiates = differentiates;
  return model;
}

Model FinishWithNextTokenLoss(Builder& b) {
  // Position i predicts label i + 1, and the last position predicts nothing.
  const Term next =
      b.Call("aten::constant_pad_nd", {b.InputNamed("labels"), Ints{-1, 1}, kIgnoredLabel});
  const Term targets = b.Call("aten::flatten.using_ints", {next});
  const auto [sum, count] =
      SumAndCount(b, "lockstep::cross_entropy_loss", {b.OutputNamed(kLogitsOutput).value}, targets);
  return b.Finish(sum, count);
}

Model FinishWithFirstClassLoss(Builder& b) {
  b.BeginModule("loss");
  const Term logits = b.LeaveAutocast({b.OutputNamed(kLogitsOutput).value});
  const Term row = b.Call("aten::log_softmax.int", {b.Call("aten::select.int", {logits, 0, 0}), 0});
  return b.Finish(b.Call("aten::neg", {b.Call("aten::select.int", {row, 0, 0})}));
}

}  // namespace lockstep
