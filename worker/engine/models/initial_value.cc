#include "worker/engine/models/initial_value.h"

#include <algorithm>

#include "common/status.h"

namespace lockstep {

absl::Status Initialise(const InitialValue& value, RandomStream stream,
                        const DistributedTensor& tensor) {
  constexpr int64_t kElementsPerRead = 1 << 18;
  if (const double* constant = std::get_if<double>(&value)) {
    tensor.local().fill_(*constant);
  } else if (const auto* normal = std::get_if<RandomNormal>(&value)) {
    stream.Fill(tensor, {Distribution::kNormal, 0, normal->deviation});
    for (const Run& run : tensor.Runs()) {
      const auto local = [&](int64_t index) { return std::max<int64_t>(index - run.first, 0); };
      run.values.slice(0, local(normal->zeros_begin), local(normal->zeros_end)).zero_();
    }
  } else {
    for (const Run& run : tensor.Runs()) {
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
