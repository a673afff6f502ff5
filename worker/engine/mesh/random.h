#pragma once

#include <cstdint>
#include <optional>

#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/mesh/random_stream.h"

namespace lockstep {

// The two generators of a rank: its local one for plain tensors, and the stream that it shares with
// a mesh. A distributed tensor assembles to the same values under every layout.
class Random {
 public:
  explicit Random(uint64_t local_seed) : local_(local_seed) {}

  // Leaves the mesh's stream alone.
  void SeedLocally(uint64_t seed) { local_ = RandomStream(seed); }
  // Starts or resets the mesh's stream with no communication. Each stage of a pipeline passes a
  // seed of its own, with its sub-mesh. The caller must be a member.
  void ManualSeed(uint64_t seed, const Mesh& mesh);
  // Nothing until the stream has started. Without ManualSeed, the first draw starts it with the
  // local seed of the mesh's first rank.
  std::optional<uint64_t> seed() const;

  // While the region is off, a block is filled as if it were a plain tensor.
  bool region() const { return region_; }
  void set_region(bool is_on) { region_ = is_on; }

  // A meta tensor draws nothing.
  void Fill(const at::Tensor& plain, Distribution of);
  void Fill(const DistributedTensor& tensor, Distribution of);

  // A new tensor that is laid out as `like`: rand_like, randn_like or randint_like.
  DistributedTensor Like(const DistributedTensor& like, Distribution of);
  // Differentiable.
  DistributedTensor Dropout(const DistributedTensor& input, double probability);

 private:
  RandomStream local_;
  std::optional<RandomStream> shared_;
  bool region_ = true;
};

// Kaiming's distribution for a weight of this global shape, before a leaky ReLU of the given slope.
Distribution KaimingUniform(at::IntArrayRef shape, double slope);

// That of PyTorch's linear and convolution layers, for a weight of this shape and for its bias.
Distribution DefaultUniform(at::IntArrayRef shape);

// The factors by which dropout multiplies.
Distribution DropoutFactors(double probability);

}  // namespace lockstep
