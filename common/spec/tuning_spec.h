// The defaults and rules of `model.lora` and `loss.dpo`.

#pragma once

#include "absl/status/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The parts of FillDefaults and CheckRun that concern them. InvalidArgument names the field.
void FillTuningDefaults(v1::JobSpec& run);

absl::Status CheckLora(const v1::Model::Lora& lora);
absl::Status CheckDpo(const v1::JobSpec& run);

}  // namespace lockstep
