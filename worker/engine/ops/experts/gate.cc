#include "worker/engine/ops/experts/gate.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include <vector>

#include "worker/engine/kernels/fused.h"

namespace lockstep {
namespace {

at::Tensor Activated(const Gate& gate, const at::Tensor& x) {
  const std::string& name = gate.activation;
  if (name == "silu") return gate.slope == 1 ? at::silu(x) : x.mul(x.mul(gate.slope).sigmoid());
  if (name == "gelu" || name == "gelu_tanh") return at::gelu(x, name == "gelu" ? "none" : "tanh");
  TORCH_CHECK(name == "relu" || name == "relu2", "it has no activation ", name);
  const at::Tensor positive = x.relu();
  return name == "relu" ? positive : positive.mul(positive);
}

}  // namespace

at::Tensor Gate::operator()(const at::Tensor& x) const {
  if (layout == "none") return Activated(*this, x);
  TORCH_CHECK(layout == "halves" || layout == "pairs", "it has no layout ", layout);
  const bool is_swiglu = activation == "silu" && slope == 1 && !limits_activation;
  if (is_swiglu && layout == "halves" && !limit && offset == 0) return SwiGluOfHalves(x);
  const std::vector<at::Tensor> parts =
      layout == "halves" ? x.chunk(2, 1) : x.unflatten(1, {-1, 2}).unbind(2);
  at::Tensor gate = limit && !limits_activation ? parts[0].clamp_max(*limit) : parts[0];
  at::Tensor up = limit ? parts[1].clamp(-*limit, *limit) : parts[1];
  if (offset != 0) up = up.add(offset);
  if (is_swiglu) return SwiGlu(gate, up);
  gate = Activated(*this, gate);
  return (limit && limits_activation ? gate.clamp_max(*limit) : gate).mul(up);
}

}  // namespace lockstep
