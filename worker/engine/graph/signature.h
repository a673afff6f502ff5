// What a graph takes from outside: a tile's rows of the batch, and the model's tensors.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/accumulate.h>

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace lockstep {

using ValueId = int;

// The label of a position that takes no part in the loss.
inline constexpr int64_t kIgnoredLabel = -100;

// Both ends are included.
struct Bounds {
  int64_t least = std::numeric_limits<int64_t>::min();
  int64_t most = std::numeric_limits<int64_t>::max();

  bool Contains(int64_t number) const { return number >= least && number <= most; }
  bool operator==(const Bounds&) const = default;
};

struct Input {
  std::string name;
  ValueId value = -1;
  c10::ScalarType dtype = c10::kLong;
  // The sizes that each dim may have, the batch's first.
  std::vector<Bounds> shape;
  // Of integer elements, besides kIgnoredLabel in a label.
  Bounds elements = {};
  bool is_label = false;
  // Whether its shape must be that of the first input.
  bool has_first_shape = false;
  // If the data lacks an optional input, its value is None.
  bool is_optional = false;
};

// A tensor that the model keeps from step to step.
struct State {
  enum Role : uint8_t {
    kParameter,
    kConstant,  // A buffer that no node writes. Every rank has all of it.
    kWritten,   // A buffer that nodes write, such as a running mean. Each tile has a copy.
  };

  int64_t elements() const { return c10::multiply_integers(shape); }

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
};

}  // namespace lockstep
