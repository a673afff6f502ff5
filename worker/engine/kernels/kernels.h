// Our own kernels. Each takes contiguous tensors, and gives the same bits on every CPU and GPU. On
// a GPU, a call on many tensors takes one launch for every few dozen of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "common/formats/stripe.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// Fills `out` with elements `first` and on of the random tensor that `key` names. With one or two
// `stripes`, from the innermost, `out` is a slice of those elements.
void FillRandom(const at::Tensor& out, int64_t first, RandomKey key, Distribution of,
                std::span<const Stripe> stripes = {});

// Elements `first` and on of a larger tensor, or of a slice of it.
struct Portion {
  at::Tensor values;
  int64_t first = 0;
  std::optional<Stripe> stripe = {};
  // The row of the results to which it adds.
  int32_t row = 0;
};

// Adds the portions' fingerprints to the int64 `fingerprints`, modulo 2^64, and their squares to
// the rows of `words`, which are sums of exact_sum.h. Either may be undefined.
void AddMeasures(std::span<const Portion> portions, const at::Tensor& fingerprints,
                 const at::Tensor& words);
// The square root of each row of such words.
at::Tensor Roots(const at::Tensor& words);

// AddMeasures for one fingerprint.
void AddFingerprint(const at::Tensor& values, int64_t first, const at::Tensor& sum);

// Adds the portions' sketches to the rows of `sums`, which are fp64 on the host. The last bits
// depend on the device, and on how a tensor is split.
void AddSketches(std::span<const Portion> portions, const at::Tensor& sums);

// Multiplies each tensor by one fp64 on its device, rounded to the tensor's type.
void Scale(std::span<const at::Tensor> tensors, const at::Tensor& factor);

// Copies each portion to `flat` from its `first` on, and fills the gaps with zeros. They are in
// rising order.
void Pack(std::span<const Portion> portions, const at::Tensor& flat);

}  // namespace lockstep
