// Our own kernels for random numbers, measurements and gradients. They take contiguous tensors and,
// except for sketches, give the same bits on every CPU and GPU. On a GPU, a call on many tensors
// takes one launch for every few dozen of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "common/formats/stripe.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// Fills `out` from the random tensor that `key` identifies, starting at its element `first`. If one
// or two `stripes` are given, the innermost first, `out` gets only the slice of those elements that
// the stripes select.
void FillRandom(const at::Tensor& out, int64_t first, RandomKey key, Distribution of,
                std::span<const Stripe> stripes = {});

// A range of the elements of a larger tensor, starting at the index `first`. With a stripe, it is a
// range of that slice of the tensor, and `first` counts within the slice.
struct Portion {
  at::Tensor values;
  int64_t first = 0;
  std::optional<Stripe> stripe = {};
  // The row of the results to which the portion is added.
  int32_t row = 0;
};

// Adds each portion's fingerprint to its element of the int64 tensor `fingerprints`, modulo 2^64.
// Adds its squares to its row of `words`, where each row is an exact sum (see exact_sum.h). Either
// result may be undefined, and is then not computed.
void AddMeasures(std::span<const Portion> portions, const at::Tensor& fingerprints,
                 const at::Tensor& words);
// Returns the square root of the exact sum in each row of `words`, which is a norm, in fp64.
at::Tensor Roots(const at::Tensor& words);

// Adds the fingerprint of `values`, which start at the index `first` of their tensor, to `sum`.
void AddFingerprint(const at::Tensor& values, int64_t first, const at::Tensor& sum);

// Adds each portion's sketch to its row of `sums`, an fp64 tensor in the host's memory. The last
// bits depend on the device, and on how a tensor is split into portions.
void AddSketches(std::span<const Portion> portions, const at::Tensor& sums);

// Multiplies each tensor in place by `factor`, a single fp64 on the same device. The factor is
// first rounded to the tensor's dtype.
void Scale(std::span<const at::Tensor> tensors, const at::Tensor& factor);

// Copies each portion into `flat` at the offset `first`, and fills the gaps with zeros. The
// portions must be in rising order.
void Pack(std::span<const Portion> portions, const at::Tensor& flat);

}  // namespace lockstep
