// The coordinator's Prometheus metrics.
#pragma once

#include <memory>

#include "common/daemon/http_server.h"
#include "coordinator/api/components.h"
#include "grpcpp/support/server_interceptor.h"
#include "prometheus/registry.h"

namespace lockstep {

// Returns an interceptor that counts and times a server's calls. `registry` must outlive the
// server.
std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> MeterCalls(
    prometheus::Registry& registry);

// Answers /metrics with the cluster's current state, and with the calls that MeterCalls has
// counted.
absl::StatusOr<HttpServer::Response> MetricsPage(Components& components,
                                                 const prometheus::Registry& calls);

}  // namespace lockstep
