#include "worker/engine/models/modules.h"

#include "worker/engine/mesh/random.h"

namespace lockstep {

std::vector<Operand> AddAffine(Builder& b, const std::string& path, const Ints& shape,
                               bool has_bias) {
  const Term weight = b.Parameter(path + ".weight", shape, DefaultUniform(shape));
  if (!has_bias) return {weight, c10::IValue()};
  return {weight, b.Parameter(path + ".bias", {shape[0]}, DefaultUniform(shape))};
}

Term AddLinear(Builder& b, const std::string& path, Term x, int64_t in, int64_t out,
               bool has_bias) {
  b.BeginModule(path);
  const std::vector<Operand> affine = AddAffine(b, path, {out, in}, has_bias);
  return b.Call("aten::linear", {x, affine[0], affine[1]});
}

Terms AddBatchNorm(Builder& b, const std::string& path, Terms xs, int64_t channels) {
  b.BeginModule(path);
  const Term weight = b.Parameter(path + ".weight", {channels}, 1.0);
  const Term bias = b.Parameter(path + ".bias", {channels}, 0.0);
  const Term mean = b.Buffer(path + ".running_mean", {channels}, b.dtype(), 0.0);
  const Term variance = b.Buffer(path + ".running_var", {channels}, b.dtype(), 1.0);
  const Term batches = b.Buffer(path + ".num_batches_tracked", {}, at::kLong, 0.0);
  for (Term& x : xs) {
    b.Call("aten::add_.Scalar", {batches, 1});
    x = b.Call("aten::batch_norm", {x, weight, bias, mean, variance, Argument::kTraining,
                                    /*momentum=*/0.1, /*eps=*/1e-5, /*cudnn_enabled=*/true});
  }
  return xs;
}

Term Dropout(Builder& b, Term x, double probability) {
  return b.Call("lockstep::dropout",
                {x, probability, Argument::kTraining, /*by_channel=*/false, Argument::kRandomKey});
}

}  // namespace lockstep
