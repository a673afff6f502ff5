#include "worker/engine/job/task_session.h"

#include "common/status.h"
#include "worker/engine/device/gpus.h"
#include "worker/engine/mesh/axes.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Session>> OpenSession(const Task& task, const Mesh& mesh) {
  ASSIGN_OR_RETURN(Part part,
                   task.PartAt({mesh.coordinate(kTensorAxis), mesh.coordinate(kSpatialAxis)},
                               task.shapes, mesh.coordinate(kShardAxis) % task.deal.expert));
  const v1::JobSpec& spec = task.spec;
  return std::make_unique<Session>(
      mesh, task.model, std::move(part),
      Session::Options{task.deal, task.cut.slices, task.stages,
                       spec.reduction() != v1::JobSpec::NATIVE, spec.seed(), spec.optimizer(),
                       task.rules, task.autocast, spec.broadcast_buffers(), task.memory_options,
                       spec.cuda_graphs()
                           ? CudaGraphRunner::Capture(std::bind_front(&Gpus::Capture, HostGpus()))
                           : nullptr});
}

}  // namespace lockstep
