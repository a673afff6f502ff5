// The coordinator's gRPC services. A handler authorizes the call, passes it on and translates the
// result. `components` must outlive each service.
#pragma once

#include <memory>

#include "coordinator/api/components.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

// Clients and admins call these.
std::unique_ptr<grpc::Service> MakeJobService(Components& components);
std::unique_ptr<grpc::Service> MakeFileService(Components& components);
std::unique_ptr<grpc::Service> MakeAdminService(Components& components);

// Workers and ranks call these, and download files from the FileService.
std::unique_ptr<grpc::Service> MakeWorkerService(Components& components);
std::unique_ptr<grpc::Service> MakeRendezvousService(Components& components);

}  // namespace lockstep
