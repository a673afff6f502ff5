// Turns a queued run into an attempt, and an attempt into its workers' assignments.
#pragma once

#include <span>
#include <string>

#include "coordinator/cluster/placement.h"
#include "coordinator/store/active_job.h"

namespace lockstep {

struct Dispatch {
  v1::MeshShape mesh;
  Placement placement;
};

// For the mesh that the run asks for.
Demand DemandOf(const v1::Job& job, const v1::Run& run);

// The largest mesh of at most `most` ranks on which an interrupted run can go on now.
Dispatch ChooseLargest(const v1::Run& run, Demand demand, int most,
                       std::span<const WorkerView> workers);

// Adds an attempt of the job's run number `index`, which starts after `step`.
void BeginAttempt(ActiveJob& active, int index, const std::string& id, int step,
                  const Dispatch& dispatch, std::span<const WorkerView> workers);

// All but the checkpoint folder.
v1::Assignment AssignmentOf(const ActiveJob& active, const v1::AttemptRecord& attempt,
                            const v1::AttemptRecord::Part& part);

}  // namespace lockstep
