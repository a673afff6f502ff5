#pragma once

#include <memory>

#include "coordinator/job_store.h"
#include "coordinator/shared_cluster.h"
#include "coordinator/storage.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

// lockstep.v1.JobService. The arguments must outlive it.
std::unique_ptr<grpc::Service> MakeJobService(SharedCluster& cluster, JobStore& store,
                                              const Storage& storage);

}  // namespace lockstep
