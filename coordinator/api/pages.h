#pragma once

#include "common/daemon/http_server.h"
#include "coordinator/api/components.h"
#include "prometheus/registry.h"

namespace lockstep {

// Answers the HTTP paths that need a token: the overview, the jobs' reports and /metrics. None of
// them changes anything. A browser gives the token as the password of Basic authentication. With
// `is_local`, a request must name this host in its Host header, which prevents DNS rebinding.
HttpServer::Response AnswerPage(const HttpServer::Request& request, Components& components,
                                const prometheus::Registry& calls, bool is_local);

}  // namespace lockstep
