// The tensors of a session under their public names, for comparisons and checkpoints.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/engine/observe/observer.h"
#include "worker/engine/train/session.h"

namespace lockstep {

struct Item {
  enum Kind : uint8_t { kParameter, kConstant, kWrittenBuffer, kOtherTilesBuffer, kOptimizerState };

  Kind kind;
  std::string name;  // "NAME", "NAME@tile3" or "NAME@exp_avg".
  const State* of;
  Share share;
  int64_t updates = 0;
  // A copy of an item may outlive `of`.
  bool is_exported = false;
};

// The name of a tensor's optimizer state `slot`, or of its copy for a tile.
std::string NameOfSlot(const State& state, std::string_view slot);
std::string NameOfCopy(const State& state, int tile);

// All that decides the session's future, in the model's order. Constants that are not saved follow
// from the model's file, and are left out.
std::vector<Item> InventoryOf(const Session& session);

std::vector<Subject> SubjectsOf(const std::vector<Item>& items,
                                std::initializer_list<Item::Kind> kinds);

}  // namespace lockstep
