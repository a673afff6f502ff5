// What a graph takes and gives: a micro-batch's inputs, the model's tensors, and named outputs.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/accumulate.h>

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "worker/engine/kernels/formulas.h"
#include "worker/engine/ops/values.h"

namespace lockstep {

// A range of integers that includes both of its ends.
struct Bounds {
  int64_t least = std::numeric_limits<int64_t>::min();
  int64_t most = std::numeric_limits<int64_t>::max();

  bool Contains(int64_t number) const { return number >= least && number <= most; }
  bool operator==(const Bounds&) const = default;
};

// A tensor of the data, with one row for each sample of the micro-batch.
struct Input {
  std::string name;
  ValueId value = -1;
  c10::ScalarType dtype = c10::kLong;
  // The sizes that each dim may have. Dim 0 is the batch.
  std::vector<Bounds> shape;
  // The values that integer elements may have. A label may also be kIgnoredLabel.
  Bounds elements = {};
  bool is_label = false;
  // Whether its shape must be that of the first input.
  bool has_first_shape = false;
  // If the data lacks an optional input, its value is None.
  bool is_optional = false;
  // An imported graph cannot read None, so its optional mask is all ones instead.
  bool is_ones_if_absent = false;
};

// A result of the model, such as its logits, by which a loss finds it.
struct NamedOutput {
  std::string name;
  ValueId value = -1;
  // The sizes that each dim may have.
  std::vector<Bounds> shape = {};
};

// A tensor that the model keeps from step to step.
struct State {
  enum Role : uint8_t {
    kParameter,
    kConstant,  // A buffer that no node writes. Every rank has all of it.
    kWritten,   // A buffer that nodes write, like a running mean. Each micro-batch has a copy.
  };

  int64_t elements() const { return c10::multiply_integers(shape); }
  // The elements that a rank stores for it. A stack pads each expert to whole blocks, so that
  // neither an expert's alignment nor the blocks of its norm depend on the expert axis.
  int64_t stored_elements() const {
    return is_stack ? shape[0] * ((elements() / shape[0] + kBlock - 1) / kBlock * kBlock)
                    : elements();
  }

  std::string name;
  ValueId value = -1;
  Role role = kParameter;
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> shape;
  // A tied parameter's other names.
  std::vector<std::string> aliases = {};
  bool requires_grad = true;
  // Whether it is in the model's state_dict, and so in an export.
  bool is_saved = true;
  // Whether each row is scaled to length 1 after every update.
  bool has_unit_rows = false;
  // False for a parameter that never changes, and that a restore takes from its initial value.
  bool is_checkpointed = true;
  // If set, the tensor draws the same initial random numbers as the one at this index of the state.
  std::optional<int> copy_of = {};
  // Whether it is a parameter that has a layer's experts along dim 0, and that only
  // lockstep::experts reads. The expert axis divides such a *stack*.
  bool is_stack = false;
};

// Whether a checkpoint has the tensor. A constant outside the state_dict follows from the model's
// definition.
inline bool NeedsCheckpoint(const State& state) {
  return state.is_checkpointed && (state.role != State::kConstant || state.is_saved);
}

}  // namespace lockstep
