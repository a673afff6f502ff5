#include "worker/engine/mesh/random.h"

#include <c10/util/accumulate.h>

#include <array>
#include <cmath>

namespace lockstep {

void Random::ManualSeed(uint64_t seed, const Mesh& mesh) {
  TORCH_CHECK(mesh.is_member(), "a rank must be a member of the mesh that it seeds");
  shared_ = RandomStream(seed);
}

std::optional<uint64_t> Random::seed() const {
  return shared_ ? std::optional(shared_->key().seed) : std::nullopt;
}

void Random::Fill(const at::Tensor& plain, Distribution of) {
  if (!plain.is_meta()) local_.Fill({{0, plain.detach().view(-1)}}, of);
}

void Random::Fill(const DistributedTensor& tensor, Distribution of) {
  if (tensor.local().is_meta() || !tensor.mesh().is_member()) return;
  if (!region_) return Fill(tensor.local(), of);
  for (const Placement& placement : tensor.placements()) {
    TORCH_CHECK(!placement.reduction, "a partial tensor cannot be filled; replicate it first");
  }
  if (!shared_) {
    std::array seed = {tensor.mesh().rank() == 0 ? static_cast<int64_t>(local_.key().seed) : 0};
    tensor.mesh().world().SumIntegers(seed);
    shared_ = RandomStream(seed[0]);
  }
  shared_->Fill(tensor.WithLocal(tensor.local().detach()).Ranges(), of);
}

DistributedTensor Random::Like(const DistributedTensor& like, Distribution of) {
  DistributedTensor drawn = like.local().is_meta() ? like : like.Allocated();
  Fill(drawn, of);
  return drawn;
}

DistributedTensor Random::Dropout(const DistributedTensor& input, double probability) {
  return input.WithLocal(input.local().mul(Like(input, DropoutFactors(probability)).local()));
}

Distribution KaimingUniform(at::IntArrayRef shape, double slope) {
  TORCH_CHECK(shape.size() >= 2, "a weight with a fan-in has at least 2 dims");
  const auto fan_in = static_cast<double>(c10::multiply_integers(shape.slice(1)));
  const double bound = std::sqrt(6 / ((1 + slope * slope) * fan_in));
  return {Distribution::kUniform, -bound, bound};
}

Distribution DefaultUniform(at::IntArrayRef shape) { return KaimingUniform(shape, std::sqrt(5.0)); }

Distribution DropoutFactors(double probability) {
  TORCH_CHECK(probability >= 0 && probability <= 1, "the dropout probability is ", probability);
  return {Distribution::kBernoulli, 1 - probability, probability < 1 ? 1 / (1 - probability) : 0};
}

}  // namespace lockstep
