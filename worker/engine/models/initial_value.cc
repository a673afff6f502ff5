#include "worker/engine/models/initial_value.h"

#include <algorithm>

#include "common/status.h"

namespace lockstep {

absl::Status Initialise(const InitialValue& value, RandomStream stream,
                        const std::vector<Run>& held) {
  constexpr int64_t kElementsPerRead = 1 << 18;
  std::vector<Run> runs;
  for (const Run& run : held) std::ranges::copy(run.Unstriped(), std::back_inserter(runs));
  if (const double* constant = std::get_if<double>(&value)) {
    for (const Run& run : held) run.values.fill_(*constant);
  } else if (const auto* distribution = std::get_if<Distribution>(&value)) {
    stream.Fill(runs, *distribution);
  } else if (const auto* normal = std::get_if<RandomNormal>(&value)) {
    stream.Fill(runs, {Distribution::kNormal, 0, normal->deviation});
    for (const Run& run : runs) {
      const auto local = [&](int64_t index) { return std::max<int64_t>(index - run.first, 0); };
      run.values.slice(0, local(normal->zeros_begin), local(normal->zeros_end)).zero_();
    }
  } else {
    for (const Run& run : runs) {
      for (int64_t done = 0; done < run.values.numel(); done += kElementsPerRead) {
        const at::Tensor part = run.values.slice(0, done, done + kElementsPerRead);
        ASSIGN_OR_RETURN(const at::Tensor read,
                         std::get<ElementReader>(value)(run.first + done, part.numel()));
        part.copy_(read);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
