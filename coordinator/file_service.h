#pragma once

#include <memory>

#include "coordinator/parts.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

std::unique_ptr<grpc::Service> MakeFileService(Parts& parts);

}  // namespace lockstep
