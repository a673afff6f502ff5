// The defaults and rules of a run's RegNet, head, self-supervised loss and images.

#pragma once

#include "absl/status/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Whether the loss compares the crops of a sample, and so takes no target.
inline bool ComparesCrops(const v1::Loss& loss) {
  return loss.has_swav() || loss.has_simclr() || loss.has_barlow_twins();
}

// The parts of FillDefaults and CheckRun that concern vision. InvalidArgument names the field.
void FillVisionDefaults(v1::JobSpec& run);

absl::Status CheckRegNet(const v1::Model& model);
absl::Status CheckVision(const v1::JobSpec& run);

}  // namespace lockstep
