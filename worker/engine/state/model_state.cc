#include "worker/engine/state/model_state.h"

#include "common/status.h"
#include "worker/engine/mesh/axes.h"

namespace lockstep {
namespace {

// The first unit that reads each value, or 0 if none does.
std::vector<int> FirstReaders(const Graph& graph) {
  std::vector<int> readers(graph.values);
  for (int unit = static_cast<int>(graph.units.size()); unit-- > 0;) {
    for (int node = graph.units[unit].begin; node < graph.units[unit].end; ++node) {
      for (const ValueId value : ValuesOf(graph.nodes[node])) readers[value] = unit;
    }
  }
  return readers;
}

}  // namespace

ModelState::ModelState(const RankLayout& layout, std::vector<Bucket> buckets,
                       std::optional<at::ScalarType> autocast, uint64_t seed)
    : layout_(layout),
      seed_(seed),
      parameters_(layout, std::move(buckets), autocast),
      buffers_(layout.data_mesh, layout.part.graph, layout.deal),
      entries_(layout.whole.state.size()),
      parameter_entries_(entries_.size()),
      owned_entries_(entries_.size()) {
  const Part& part = layout.part;
  const std::vector<int> readers = FirstReaders(part.graph);
  for (int entry = 0; entry < std::ssize(part.origins); ++entry) {
    const Part::Origin& origin = part.origins[entry];
    entries_[origin.index].push_back(entry);
    if (parameters_.Holds(entry)) parameter_entries_[origin.index].push_back(entry);
    // Where ranks hold copies, the owner is in the first stage that reads the tensor, and is the
    // first along the spatial axis and, unless the tensor is sliced, along the tensor axis.
    if (layout.stage.Has(readers[part.graph.state[entry].value]) &&
        layout.mesh.coordinate(kSpatialAxis) == 0 &&
        (origin.stripe || layout.mesh.coordinate(kTensorAxis) == 0)) {
      owned_entries_[origin.index].push_back(entry);
    }
  }
}

absl::Status ModelState::Load(int index, const std::vector<InitialValue>& copies) {
  for (const int entry : entries_[index]) {
    for (int copy = 0; copy < buffers_.Copies(entry); ++copy)
      RETURN_IF_ERROR(Fill(entry, copies[copy % copies.size()], buffers_.Flat(entry, copy)));
    if (parameters_.Holds(entry)) RETURN_IF_ERROR(Fill(entry, copies[0], parameters_.Flat(entry)));
  }
  return absl::OkStatus();
}

absl::Status ModelState::Fill(int entry, const InitialValue& value,
                              const DistributedTensor& flat) const {
  const int index = layout_.IndexOf(entry);
  const RandomStream stream(seed_, /*step=*/0, layout_.whole.state[index].copy_of.value_or(index));
  return Initialise(value, stream, InWholeTensor(entry, flat.Ranges()));
}

Share ModelState::ShareOf(int index, int copy) const {
  return ShareOf(index, [&](int entry) {
    return parameters_.Holds(entry) ? parameters_.Flat(entry) : buffers_.Flat(entry, copy);
  });
}

Share ModelState::ShareOf(int index, const ByEntry& tensors) const {
  Share share;
  for (const int entry : owned_entries_[index])
    std::ranges::copy(InWholeTensor(entry, tensors(entry).OwnRanges()), std::back_inserter(share));
  return share;
}

Share ModelState::HeldOf(int index, const ByEntry& tensors) const {
  Share held;
  for (const int entry : EntriesOf(index))
    std::ranges::copy(InWholeTensor(entry, tensors(entry).Ranges()), std::back_inserter(held));
  return held;
}

Share ModelState::InWholeTensor(int entry, Share ranges) const {
  const Part::Origin& origin = layout_.part.origins[entry];
  for (ElementRange& range : ranges) range.stripe = origin.stripe;
  const State& state = layout_.part.graph.state[entry];
  if (!state.is_stack) return ranges;

  const int64_t size = state.elements() / state.shape[0];
  const int64_t stride = state.stored_elements() / state.shape[0];
  Share unpadded;
  for (const ElementRange& range : ranges) {
    if (size == stride) {
      unpadded.push_back({origin.first_expert * size + range.first, range.values, range.stripe});
      continue;
    }
    const int64_t last = range.first + range.values.numel();
    for (int64_t expert = range.first / stride; expert * stride < last; ++expert) {
      const int64_t begin = std::max(range.first, expert * stride);
      const int64_t end = std::min(last, expert * stride + size);
      if (begin >= end) continue;
      unpadded.push_back({(origin.first_expert + expert) * size + begin - expert * stride,
                          range.values.slice(0, begin - range.first, end - range.first),
                          range.stripe});
    }
  }
  return unpadded;
}

}  // namespace lockstep
