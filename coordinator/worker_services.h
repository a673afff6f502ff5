// The services that workers call. The arguments must outlive them.
#pragma once

#include <memory>

#include "coordinator/cluster.h"
#include "coordinator/rendezvous.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

std::unique_ptr<grpc::Service> MakeWorkerService(Cluster& cluster);
std::unique_ptr<grpc::Service> MakeRendezvousService(Rendezvous& rendezvous);

}  // namespace lockstep
