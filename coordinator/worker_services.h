#pragma once

#include <atomic>
#include <memory>

#include "coordinator/rendezvous.h"
#include "coordinator/shared_cluster.h"
#include "coordinator/storage.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

// The arguments must outlive the services. Once `closing` is true, a stream that ends is the
// coordinator's doing, and its worker keeps its lease.
std::unique_ptr<grpc::Service> MakeWorkerService(SharedCluster& cluster, const Storage& storage,
                                                 const std::atomic<bool>& closing);
std::unique_ptr<grpc::Service> MakeRendezvousService(Rendezvous& rendezvous);

}  // namespace lockstep
