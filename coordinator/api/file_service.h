#pragma once

#include <memory>

#include "coordinator/api/components.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

std::unique_ptr<grpc::Service> MakeFileService(Parts& parts);

}  // namespace lockstep
