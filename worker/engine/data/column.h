#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/files/array.h"
#include "worker/engine/graph/signature.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// What a check at submission knows of the step that will read the data first.
struct FirstStep {
  // The samples that it reads, or none if they are not known.
  std::vector<int64_t> rows = {};
  // Whether a NaN or an infinity among them is sure to fail the step.
  bool needs_finite_values = false;
};

// The data for one input of the model, with a row for each sample.
struct Column {
  // How many elements Verify reads from the start of a column. It reads at most as many again for
  // the rows of the first step.
  static constexpr int64_t kVerifiedElements = 1 << 28;
  // Of a computed array it reads no more than this many rows.
  static constexpr int64_t kVerifiedComputedRows = 1 << 16;
  // Reads one sample, as a 1-D tensor of the stored dtype. InvalidArgument names a value that the
  // input cannot take, so no such value ever reaches the model.
  absl::StatusOr<at::Tensor> ReadRow(int64_t row) const;

  // Looks for a value that ReadRow would refuse, in the first `limit` elements and in the rows of
  // `step`. A NaN or an infinity adds to `warnings`, unless it is sure to fail the step.
  absl::Status Verify(const FirstStep& step, std::vector<std::string>& warnings,
                      int64_t limit = kVerifiedElements) const;

  Array array;  // Its first dim counts the samples.
  Input input;
  std::string name = {};  // The file and the tensor, for messages.
  // If this is set, the values are drawn at random and the array has no file.
  std::optional<std::pair<RandomKey, Distribution>> drawn = {};
};

}  // namespace lockstep
