#pragma once

#include <string>

#include "common/daemon/http_server.h"
#include "prometheus/labels.h"
#include "prometheus/registry.h"

namespace lockstep {

// Builds one response to Prometheus's request for /metrics. Every response includes Lockstep's
// version and the memory of this process.
class Scrape {
 public:
  Scrape();

  void Gauge(const char* name, const char* help, double value,
             const prometheus::Labels& labels = {});
  void Counter(const char* name, const char* help, double value,
               const prometheus::Labels& labels = {});

  // Returns the response. If `lasting` is given, its metrics, which accumulate between scrapes, are
  // appended.
  HttpServer::Response Finish(const prometheus::Registry* lasting = nullptr) const;

 private:
  prometheus::Registry registry_;
};

}  // namespace lockstep
