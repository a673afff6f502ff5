#include "worker/engine/models/supervised.h"

#include <ATen/core/Reduction.h>

namespace lockstep {

Model FinishSupervised(Builder& b, const v1::Loss& spec, const Prediction& prediction) {
  const Term x = prediction.values;
  b.BeginModule("loss");
  Term loss;
  std::optional<Term> count;
  if (spec.has_mse()) {
    const Term target = b.AddInput({.name = "target",
                                    .dtype = b.dtype(),
                                    .shape = std::vector<Bounds>(2 + prediction.spatial_dims)});
    loss = b.Call("aten::mse_loss", {x, target});
  } else {
    const Term labels = b.AddInput({.name = "target",
                                    .shape = std::vector<Bounds>(1 + prediction.spatial_dims),
                                    .elements = {0, prediction.channels - 1},
                                    .is_label = true});
    loss = b.Call("aten::cross_entropy_loss",
                  {x, labels, c10::IValue(), int64_t{at::Reduction::Sum}, kIgnoredLabel});
    count = b.Call("aten::sum", {b.Call("aten::ne.Scalar", {labels, kIgnoredLabel})});
  }
  if (prediction.watched) {
    const Term slope =
        b.Call("lockstep::grad", {b.Call("aten::sum", {x}), std::vector{*prediction.watched}});
    Term penalty = b.Call("aten::mean", {b.Call("aten::mul.Tensor", {slope, slope})});
    if (count) penalty = b.Call("aten::mul.Tensor", {penalty, *count});
    loss = b.Call("aten::add.Tensor", {loss, penalty, spec.gradient_penalty()});
  }
  Model model = b.Finish(loss, count);
  model.graph.differentiates = prediction.watched.has_value();
  model.prediction = x.id;
  return model;
}

}  // namespace lockstep
