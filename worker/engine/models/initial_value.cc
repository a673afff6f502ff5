#include "worker/engine/models/initial_value.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

// Draws the elements beyond the bound again, under other seeds. Each stays a function of its index.
void Truncate(const RandomNormal& normal, RandomKey key, const ElementRange& range) {
  constexpr uint64_t kMostRounds = 64;
  constexpr uint64_t kOddConstant = 0x9E3779B97F4A7C15;
  for (uint64_t round = 1; round <= kMostRounds; ++round) {
    const at::Tensor is_beyond = range.values.abs().gt(normal.bound);
    if (!is_beyond.any().item<bool>()) return;
    const at::Tensor redrawn = range.values.new_empty(range.values.sizes());
    FillRandom(redrawn, range.first, {key.seed + round * kOddConstant, key.counter},
               {Distribution::kNormal, 0, normal.deviation});
    range.values.copy_(redrawn.where(is_beyond, range.values));
  }
  range.values.clamp_(-normal.bound, normal.bound);
}

}  // namespace

absl::Status Initialise(const InitialValue& value, RandomStream stream,
                        const std::vector<ElementRange>& held) {
  constexpr int64_t kElementsPerRead = 1 << 18;
  std::vector<ElementRange> ranges;
  for (const ElementRange& range : held)
    std::ranges::copy(range.Unstriped(), std::back_inserter(ranges));
  if (const double* constant = std::get_if<double>(&value)) {
    for (const ElementRange& range : held) range.values.fill_(*constant);
  } else if (const auto* distribution = std::get_if<Distribution>(&value)) {
    stream.Fill(ranges, *distribution);
  } else if (const auto* normal = std::get_if<RandomNormal>(&value)) {
    const RandomKey key = stream.key();
    stream.Fill(ranges, {Distribution::kNormal, 0, normal->deviation});
    for (const ElementRange& range : ranges) {
      if (normal->bound > 0) Truncate(*normal, key, range);
      const auto local = [&](int64_t index) { return std::max<int64_t>(index - range.first, 0); };
      range.values.slice(0, local(normal->zeros_begin), local(normal->zeros_end)).zero_();
    }
  } else {
    for (const ElementRange& range : ranges) {
      for (int64_t done = 0; done < range.values.numel(); done += kElementsPerRead) {
        const at::Tensor part = range.values.slice(0, done, done + kElementsPerRead);
        ASSIGN_OR_RETURN(const at::Tensor read,
                         std::get<ElementReader>(value)(range.first + done, part.numel()));
        if (read.defined()) part.copy_(read);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
