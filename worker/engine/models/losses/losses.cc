#include "worker/engine/models/losses/losses.h"

#include "worker/engine/models/losses/crops.h"
#include "worker/engine/models/losses/supervised.h"

namespace lockstep {

Model AddLoss(Model model, const v1::JobSpec& run, at::ScalarType dtype) {
  Builder b(std::move(model), dtype);
  const auto has = [&](std::string_view output) { return b.graph().FindOutput(output) != nullptr; };
  if (has(kEmbeddingsOutput)) return FinishWithCropLoss(b, run);
  if (has(kPredictionOutput)) return FinishWithSupervisedLoss(b, run.loss());
  // The tiny RegNet has logits too, but takes no labels.
  return run.model().has_regnet() ? FinishWithFirstClassLoss(b) : FinishWithNextTokenLoss(b);
}

}  // namespace lockstep
