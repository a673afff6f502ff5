// Which runs a worker of release 0.2 can take. It would ignore the fields that it does not know.
#pragma once

#include <algorithm>

#include "common/spec/job_state.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

inline bool IsOfRelease02(const v1::Worker& worker) { return IsOfRelease02(worker.numerics()); }

inline bool NeedsLaterRelease(const v1::Data& data) {
  return data.has_prepared() || !data.mix().empty() || data.has_tokenizer_folder() ||
         data.offset() != 0 ||
         std::ranges::any_of(data.crops(), [](const auto& crop) { return crop.has_resize(); });
}

// `inputs` are those of the run's job.
inline bool NeedsLaterRelease(const v1::JobSpec& run,
                              const google::protobuf::RepeatedPtrField<v1::InputFile>& inputs) {
  // Only a trace of version 2 or later has members.
  if (run.has_recorded() && std::ranges::count(inputs, run.recorded(), &v1::InputFile::path) > 0)
    return true;
  return run.model().has_lora() || run.model().has_graph() || run.loss().has_dpo() ||
         run.loss().whole_batch() || run.optimizer().schedule().has_decay_steps() ||
         run.optimizer().has_muon() || run.mesh().has_expert() || run.cut().has_context() ||
         run.checkpoint().keep_best() || NeedsLaterRelease(run.data()) ||
         NeedsLaterRelease(run.validation().data());
}

}  // namespace lockstep
