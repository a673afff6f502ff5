#pragma once

#include <memory>

#include "coordinator/job_store.h"
#include "coordinator/storage.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

// The arguments must outlive the service.
std::unique_ptr<grpc::Service> MakeFileService(const Storage& storage, JobStore& store);

}  // namespace lockstep
