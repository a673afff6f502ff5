// The spec of a fork, as far as both the client and the coordinator work it out.
#pragma once

#include "common/spec/arithmetic.h"
#include "common/spec/run_spec.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// The spec to which a fork's changes apply: that of the job's run number `run`, under the job's
// name, and without its `sweep` and `profile`.
inline v1::JobSpec BaseOfFork(const v1::Job& job, int run) {
  v1::JobSpec spec = job.runs(run).spec();
  spec.clear_name();
  if (job.spec().has_name()) spec.set_name(job.name());
  spec.clear_sweep();
  spec.clear_profile();
  return spec;
}

// Returns the fork's spec in the form that PlanJob takes. A resolved run states some things twice,
// such as `cut.data` and `micro_batch_size`, so this drops the one that the fork has not changed.
// It also drops the parent's `data.offset`, as a fork gets its own. A fork keeps its parent's
// arithmetic, unless it names another or its device rules that out.
inline v1::JobSpec WithoutStaleFields(v1::JobSpec fork, const v1::JobSpec& parent) {
  if (fork.data().offset() == parent.data().offset() && parent.data().has_offset())
    fork.mutable_data()->clear_offset();
  if (fork.batch_norm().broadcast_buffers() != parent.batch_norm().broadcast_buffers() &&
      fork.broadcast_buffers() == parent.broadcast_buffers())
    fork.clear_broadcast_buffers();
  const bool has_new_cut = fork.sweep().contains("cut.data") ||
                           (fork.cut().has_data() && fork.cut().data() != parent.cut().data());
  if (has_new_cut) {
    if (fork.micro_batch_size() == parent.micro_batch_size()) fork.clear_micro_batch_size();
  } else if (fork.has_micro_batch_size() || fork.sweep().contains("micro_batch_size")) {
    fork.mutable_cut()->clear_data();
  }
  // A fork keeps its parent's cut, whose default must not follow the fork's mesh.
  if (!fork.cut().has_context()) fork.mutable_cut()->set_context(ContextSlices(parent.cut()));
  if (!fork.arithmetic() && parent.arithmetic()) fork.set_arithmetic(parent.arithmetic());
  if (IsPortable(fork) && IsPortable(parent) && !SettingAgainstPortable(fork).empty())
    fork.set_arithmetic(v1::JobSpec::VENDOR);
  return fork;
}

}  // namespace lockstep
