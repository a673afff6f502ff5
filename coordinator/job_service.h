#pragma once

#include <memory>

#include "coordinator/cluster.h"
#include "coordinator/job_store.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

// lockstep.v1.JobService. The arguments must outlive it.
std::unique_ptr<grpc::Service> MakeJobService(Cluster& cluster, JobStore& store);

}  // namespace lockstep
