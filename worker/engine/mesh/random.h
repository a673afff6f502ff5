#pragma once

#include <cstdint>
#include <optional>

#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/mesh/random_stream.h"

namespace lockstep {

// A rank's two random generators: a local one for plain tensors, and a stream that all ranks of a
// mesh share. A distributed tensor gets the same global values under any placements.
class Random {
 public:
  explicit Random(uint64_t local_seed) : local_(local_seed) {}

  // Reseeds only the local generator.
  void SeedLocally(uint64_t seed) { local_ = RandomStream(seed); }
  // Starts or resets the mesh's stream with no communication. Each stage of a pipeline passes a
  // seed of its own, with its sub-mesh. The caller must be a member.
  void ManualSeed(uint64_t seed, const Mesh& mesh);
  // The seed of the mesh's stream, once that has started. Without ManualSeed, the first draw starts
  // it with the local seed of the mesh's first rank.
  std::optional<uint64_t> seed() const;

  // The distributed region, as in DTensor's random tracker. While it is off, a distributed tensor's
  // block is filled from the local generator, as if it were a plain tensor.
  bool region() const { return region_; }
  void set_region(bool is_on) { region_ = is_on; }

  // These fill a tensor in place. A meta tensor takes no numbers from a generator.
  void Fill(const at::Tensor& plain, Distribution of);
  void Fill(const DistributedTensor& tensor, Distribution of);

  // Returns a new tensor with the placements of `like`, as rand_like, randn_like and randint_like
  // do.
  DistributedTensor Like(const DistributedTensor& like, Distribution of);
  // The result is differentiable.
  DistributedTensor Dropout(const DistributedTensor& input, double probability);

 private:
  RandomStream local_;
  std::optional<RandomStream> shared_;
  bool region_ = true;
};

// Kaiming's distribution for a weight of this global shape, before a leaky ReLU of the given slope.
Distribution KaimingUniform(at::IntArrayRef shape, double slope);

// The distribution with which PyTorch starts a linear or convolution weight of this shape, and its
// bias.
Distribution DefaultUniform(at::IntArrayRef shape);

// The distribution of the factors by which dropout multiplies: 0, or 1 / (1 - probability).
Distribution DropoutFactors(double probability);

}  // namespace lockstep
