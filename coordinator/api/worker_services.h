#pragma once

#include <memory>

#include "coordinator/api/components.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

std::unique_ptr<grpc::Service> MakeWorkerService(Parts& parts);
std::unique_ptr<grpc::Service> MakeRendezvousService(Parts& parts);

}  // namespace lockstep
