#include "worker/engine/train/inventory.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace lockstep {

std::vector<Item> InventoryOf(const Session& session) {
  std::vector<Item> items;
  const std::map<int, Optimizer::Memory>& memories = session.optimizer().memory();
  for (int index = 0; index < std::ssize(session.graph().state); ++index) {
    const State& state = session.graph().state[index];
    if (state.role == State::kParameter) {
      items.push_back(
          {Item::kParameter, state.name, &state, session.parameters().Flat(index).OwnRuns()});
    }
    if (const auto memory = memories.find(index); memory != memories.end()) {
      items.back().updates = memory->second.updates;
      for (const auto& [name, tensor] : memory->second.tensors) {
        items.push_back(
            {Item::kOptimizerState, absl::StrCat(state.name, "@", name), &state, tensor.OwnRuns()});
      }
    }
    if (state.role == State::kConstant && !state.is_saved) continue;
    for (int copy = 0; copy < session.buffers().Copies(index); ++copy) {
      const Item::Kind first =
          state.role == State::kWritten ? Item::kWrittenBuffer : Item::kConstant;
      items.push_back({copy == 0 ? first : Item::kOtherTilesBuffer,
                       copy == 0 ? state.name : absl::StrCat(state.name, "@tile", copy), &state,
                       session.buffers().Flat(index, copy).OwnRuns()});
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
