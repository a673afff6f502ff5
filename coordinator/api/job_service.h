#pragma once

#include <memory>

#include "coordinator/api/components.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

std::unique_ptr<grpc::Service> MakeJobService(Parts& parts);

}  // namespace lockstep
