// The rules of a run's `arithmetic` that need no knowledge of its model.
#pragma once

#include <string>

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

inline bool IsPortable(const v1::JobSpec& run) { return run.arithmetic() == v1::JobSpec::PORTABLE; }

// Names a setting of the run that rules out portable arithmetic. Returns "" if there is none.
inline std::string SettingAgainstPortable(const v1::JobSpec& run) {
  if (run.device() == v1::CUDA) return "device: cuda";
  // Its loss scaler provokes NaNs, and the bits of a NaN depend on the instruction that made it.
  return run.precision() == v1::JobSpec::FP16 ? "precision: fp16" : "";
}

// Records a run's arithmetic, and fills in the defaults that follow from it. The `threads` of a
// portable run stay open, as each worker has its own default.
inline void SetArithmetic(v1::JobSpec::Arithmetic arithmetic, v1::JobSpec& run) {
  run.set_arithmetic(arithmetic);
  if (IsPortable(run) && !run.device()) run.set_device(v1::CPU);
  if (!IsPortable(run) && !run.has_threads()) run.set_threads(1);
}

}  // namespace lockstep
