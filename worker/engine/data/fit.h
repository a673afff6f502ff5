// Decides whether stored data fits an input of the model.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/formats/safetensors.h"
#include "worker/engine/graph/signature.h"

namespace lockstep {

// Returns the values that an integer input takes: those that the model allows and its dtype holds.
Bounds AcceptedIntegers(const Input& input);

// Says each way in which the shape and the dtype of `stored` do not fit `input`. Dim 0 counts the
// samples, and may have any size.
std::vector<std::string> LayoutFaults(const StoredTensor& stored, const Input& input);

// An element of a tensor, by its row-major index and by its value as text.
struct OddElement {
  int64_t index = 0;
  std::string value;
};

// Finds the first of `values` that `input` cannot take: one outside AcceptedIntegers, a fraction in
// a mask, or a finite number that the input's dtype would round to infinity. `values` must be
// contiguous, and of a dtype that LayoutFaults accepts.
std::optional<OddElement> FindMisfit(const at::Tensor& values, const Input& input);

// Describes the values that FindMisfit accepts, as in "0 to 9, or -100".
std::string AcceptedValuesText(const Input& input);

// Finds the first NaN or infinity.
std::optional<OddElement> FindNotFinite(const at::Tensor& values);

}  // namespace lockstep
