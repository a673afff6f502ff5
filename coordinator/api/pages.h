#pragma once

#include "common/daemon/http_server.h"
#include "coordinator/api/components.h"
#include "prometheus/registry.h"

namespace lockstep {

// Answers all of the coordinator's HTTP paths that need a token, and changes nothing. A browser
// gives the token as the password of Basic authentication. With `is_local`, it answers only to the
// names of this host, since a page from elsewhere could point its own name here.
HttpServer::Response AnswerPage(const HttpServer::Request& request, Parts& parts,
                                const prometheus::Registry& calls, bool is_local);

}  // namespace lockstep
