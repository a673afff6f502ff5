// The tensors of a session under their public names, for comparisons and checkpoints.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/engine/observe/observer.h"
#include "worker/engine/train/session.h"

namespace lockstep {

// One tensor of a session, and the elements of it that this rank owns.
struct Item {
  enum Kind : uint8_t {
    kParameter,
    kConstant,
    kWrittenBuffer,     // The first micro-batch's copy of a buffer that the model writes.
    kOtherTilesBuffer,  // Another micro-batch's copy.
    kOptimizerState,
  };

  Kind kind;
  std::string name;  // "NAME", "NAME@tile3" or "NAME@exp_avg".
  const State* of;   // The model's tensor, which gives the shape and the dtype.
  Share share;
  int64_t updates = 0;
  // Whether an export of the model has it. The background writer reads this after `of` may be gone.
  bool is_exported = false;
};

// The names of a tensor of a parameter's optimizer state, and of one micro-batch's copy of a
// buffer.
std::string NameOfSlot(const State& state, std::string_view slot);
std::string NameOfCopy(const State& state, int tile);

// Lists every tensor that later steps depend on, in the model's order. It leaves out those for
// which NeedsCheckpoint is false.
std::vector<Item> InventoryOf(const Session& session);

// Selects the items of some kinds, to be measured.
std::vector<Subject> SubjectsOf(const std::vector<Item>& items,
                                std::initializer_list<Item::Kind> kinds);

}  // namespace lockstep
