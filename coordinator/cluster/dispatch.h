// Turns a queued run into an attempt, and an attempt into its workers' assignments.
#pragma once

#include <span>
#include <string>

#include "coordinator/cluster/placement.h"
#include "coordinator/store/active_job.h"

namespace lockstep {

// The mesh on which a run is to start, and the slot of each of its ranks.
struct Dispatch {
  v1::MeshShape mesh;
  Placement placement;
};

// Returns the numerics identity that a run has on this worker.
const std::string& NumericsOf(const v1::JobSpec& run, const v1::Worker& worker);

// Returns what a run needs of the workers on the mesh that it asks for.
Demand DemandOf(const v1::Job& job, const v1::Run& run);

// Places an interrupted run on the largest mesh that fits now and has at most `most` ranks. If none
// fits, the placement has no slots, and says why the run's smallest mesh does not.
Dispatch ChooseLargest(const v1::Run& run, Demand demand, int most,
                       std::span<const WorkerView> workers);

// Adds an attempt of the run with this index to the job in memory. It starts after `step`.
void AddAttempt(ActiveJob& active, int index, const std::string& id, int step,
                const Dispatch& dispatch, std::span<const WorkerView> workers);

// Returns what one worker must do for an attempt. The caller fills in `checkpoint_folder`.
v1::Assignment AssignmentOf(const ActiveJob& active, const v1::AttemptRecord& attempt,
                            const v1::AttemptRecord::Part& part);

}  // namespace lockstep
