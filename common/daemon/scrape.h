#pragma once

#include <string>

#include "common/daemon/http_server.h"
#include "prometheus/labels.h"
#include "prometheus/registry.h"

namespace lockstep {

// One answer to /metrics. It starts with the release and the memory of this process.
class Scrape {
 public:
  Scrape();

  void Gauge(const char* name, const char* help, double value,
             const prometheus::Labels& labels = {});
  void Counter(const char* name, const char* help, double value,
               const prometheus::Labels& labels = {});

  // With those of `lasting`, if it is given.
  HttpServer::Response Finish(const prometheus::Registry* lasting = nullptr) const;

 private:
  prometheus::Registry registry_;
};

}  // namespace lockstep
