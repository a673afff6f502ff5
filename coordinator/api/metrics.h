// What the coordinator tells Prometheus.
#pragma once

#include <memory>

#include "common/daemon/http_server.h"
#include "coordinator/api/components.h"
#include "grpcpp/support/server_interceptor.h"
#include "prometheus/registry.h"

namespace lockstep {

// Counts and times a server's calls in `registry`, which must outlive it.
std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> MeterCalls(
    prometheus::Registry& registry);

absl::StatusOr<HttpServer::Response> MetricsPage(Parts& parts, const prometheus::Registry& calls);

}  // namespace lockstep
