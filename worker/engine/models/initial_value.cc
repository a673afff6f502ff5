#include "worker/engine/models/initial_value.h"

#include <algorithm>

#include "common/status.h"

namespace lockstep {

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
    stream.Fill(ranges, {Distribution::kNormal, 0, normal->deviation});
    for (const ElementRange& range : ranges) {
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
