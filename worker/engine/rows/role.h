// A value's role says how its copy in one micro-batch relates to the value that the model would
// compute on the whole batch.
#pragma once

#include <cstdint>
#include <optional>

namespace lockstep {

// Says where the rows lie in a tensor, as RowPlace does, and whether the data has thinned them out.
struct RowLayout {
  // The `repeats` of a tensor such as zeros(n), whose entries are alike and so fit any order.
  static constexpr int64_t kAnyRepeats = 0;

  bool is_selected() const { return selection >= 0; }
  RowLayout At(int64_t other_dim) const { return {other_dim, repeats, selection}; }

  // Returns the layout that both fit, at this one's dim, if equal indices belong to the same row.
  std::optional<RowLayout> MergedWith(const RowLayout& other) const {
    if (is_selected() != other.is_selected()) return std::nullopt;
    if (repeats == kAnyRepeats) return other.At(dim);
    if (other.repeats == kAnyRepeats || other.repeats == repeats) return *this;
    return std::nullopt;
  }

  int64_t dim = 0;
  int64_t repeats = 1;
  // The index of the node that picked the entries along `dim` by a mask, as x[mask] does, or -1.
  // Each row then has any number of entries.
  int selection = -1;
};

// Describes the dim that a tensor of positions, such as arange(len(x)), points into.
struct RowPositions {
  RowLayout rows;
  // The size of that dim in the example batch.
  int64_t extent = 0;
};

struct RowRole {
  enum Kind : uint8_t {
    kCommon,  // Every micro-batch has the whole batch's value.
    kRows,    // Each micro-batch has its own rows of the whole batch's value.
    kTerm,    // The whole batch's value is the mean of the micro-batches', weighted by their rows.
    kSize,    // A number that depends on how many rows, or selected entries, the micro-batch has.
    kLocal,   // Nothing is known.
  };

  Kind kind = kCommon;
  // For kRows. For kSize, only the `selection` counts.
  RowLayout rows = {};
  // Set if the elements count rows from the start of the micro-batch, and not of the whole batch.
  // Such a tensor may only serve as an index.
  std::optional<RowPositions> positions = {};
  // For kCommon: whether the value has, or counts, the rows of all micro-batches.
  bool is_whole = false;
  // For kSize: whether the number is a fixed multiple of the number of rows.
  bool is_proportional = false;
  // For a number, its value in the example batch, if that is known.
  std::optional<double> example = {};
  // For kCommon: whether it derives from a total.
  bool has_total = false;
  // For kTerm: whether it holds a sum over rows that no total has scaled.
  bool has_bare_sum = false;
};

}  // namespace lockstep
