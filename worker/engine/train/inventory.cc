#include "worker/engine/train/inventory.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace lockstep {

std::string NameOfSlot(const State& state, std::string_view slot) {
  return absl::StrCat(state.name, "@", slot);
}

std::string NameOfCopy(const State& state, int tile) {
  return tile == 0 ? state.name : absl::StrCat(state.name, "@tile", tile);
}

std::vector<Item> InventoryOf(const Session& session) {
  std::vector<Item> items;
  for (int index = 0; index < std::ssize(session.graph().state); ++index) {
    const State& state = session.graph().state[index];
    if (!NeedsCheckpoint(state)) continue;
    const Item::Kind kind = state.role == State::kParameter ? Item::kParameter
                            : state.role == State::kWritten ? Item::kWrittenBuffer
                                                            : Item::kConstant;
    items.push_back({kind, state.name, &state, session.ShareOfState(index), session.updates(index),
                     state.is_saved});
    const std::vector<std::string> slots = session.optimizer().StateNames(index);
    for (size_t slot = 0; slot < slots.size() && session.updates(index) > 0; ++slot) {
      items.push_back({Item::kOptimizerState, NameOfSlot(state, slots[slot]), &state,
                       session.ShareOfOptimizerState(index, slot)});
    }
    for (int tile = 1; tile < session.options().deal.tiles && state.role == State::kWritten;
         ++tile) {
      items.push_back({Item::kOtherTilesBuffer, NameOfCopy(state, tile), &state,
                       session.ShareOfState(index, tile)});
    }
  }
  return items;
}

std::vector<Subject> SubjectsOf(const std::vector<Item>& items,
                                std::initializer_list<Item::Kind> kinds) {
  std::vector<Subject> subjects;
  for (const Item& item : items) {
    if (std::ranges::count(kinds, item.kind) > 0) subjects.push_back({item.name, item.share});
  }
  return subjects;
}

}  // namespace lockstep
