#include "worker/engine/data/column.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/data/fit.h"

namespace lockstep {
namespace {

constexpr int64_t kElementsPerRead = 1 << 16;

int64_t RowElements(const Column& column) {
  return column.array.stored.elements() / column.array.stored.shape[0];
}

// Names an element that was found in a read that began at element `first`.
std::string DescribeElement(const Column& column, int64_t first, const OddElement& element) {
  return absl::StrCat(column.name, ": sample ", (first + element.index) / RowElements(column),
                      " holds ", element.value);
}

absl::StatusOr<at::Tensor> ReadFitting(const Column& column, int64_t first, int64_t count) {
  ASSIGN_OR_RETURN(const at::Tensor values, column.array.Read(first, count));
  if (const std::optional<OddElement> misfit = FindMisfit(values, column.input)) {
    return BadInput(DescribeElement(column, first, *misfit), ", but the model takes ",
                    AcceptedValuesText(column.input));
  }
  return values;
}

// Checks elements [first, end) in small reads. Returns the description of the first that is not
// finite, or an empty string.
absl::StatusOr<std::string> ScanElements(const Column& column, int64_t first, int64_t end) {
  std::string not_finite;
  for (; first < end; first += kElementsPerRead) {
    ASSIGN_OR_RETURN(const at::Tensor values,
                     ReadFitting(column, first, std::min(kElementsPerRead, end - first)));
    if (!not_finite.empty()) continue;
    if (const std::optional<OddElement> found = FindNotFinite(values))
      not_finite = DescribeElement(column, first, *found);
  }
  return not_finite;
}

// Whether any of the first `end` labels is a target. That is nearly always so in the first read.
absl::StatusOr<bool> HasTarget(const Column& column, int64_t end) {
  for (int64_t first = 0; first < end; first += kElementsPerRead) {
    ASSIGN_OR_RETURN(const at::Tensor labels,
                     column.array.Read(first, std::min(kElementsPerRead, end - first)));
    if (labels.to(at::kLong).ne(kIgnoredLabel).any().item<bool>()) return true;
  }
  return false;
}

}  // namespace

absl::StatusOr<at::Tensor> Column::ReadRow(int64_t row) const {
  return ReadFitting(*this, row * RowElements(*this), RowElements(*this));
}

absl::Status Column::Verify(const FirstStep& step, std::vector<std::string>& warnings,
                            int64_t limit) const {
  if (array.is_computed) limit = std::min(limit, kVerifiedComputedRows * RowElements(*this));
  const int64_t head = std::min(array.stored.elements(), limit);
  ASSIGN_OR_RETURN(std::string not_finite, ScanElements(*this, 0, head));
  if (input.is_label || input.name == "labels") {
    ASSIGN_OR_RETURN(const bool has_target, HasTarget(*this, head));
    if (!has_target) {
      warnings.push_back(absl::StrCat(name, ": all ", head, " labels that were checked are -100, ",
                                      "so none of those samples has a target"));
    }
  }
  const int64_t width = RowElements(*this);
  for (const int64_t row : step.rows) {
    if ((row + 1) * width <= head && not_finite.empty()) continue;
    const int64_t count = std::min(width, limit);
    limit -= count;
    ASSIGN_OR_RETURN(const std::string found,
                     ScanElements(*this, row * width, row * width + count));
    if (!found.empty() && step.needs_finite_values)
      return BadInput(found, ", but the model takes finite numbers; replace the value");
    if (not_finite.empty()) not_finite = found;
  }
  if (!not_finite.empty()) {
    warnings.push_back(not_finite +
                       "; unless the model masks such values, the loss of a step that reads one "
                       "is not finite");
  }
  return absl::OkStatus();
}

}  // namespace lockstep
