#include "common/daemon/scrape.h"

#include <unistd.h>

#include <fstream>

#include "common/version.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/text_serializer.h"

namespace lockstep {

Scrape::Scrape() {
  Gauge("lockstep_build_info", "Always 1. The label gives the version of Lockstep.", 1,
        {{"version", kVersion}});
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  Gauge("process_resident_memory_bytes", "The resident memory of this daemon.",
        resident_pages * getpagesize());
}

void Scrape::Gauge(const char* name, const char* help, double value,
                   const prometheus::Labels& labels) {
  prometheus::BuildGauge().Name(name).Help(help).Register(registry_).Add(labels).Set(value);
}

void Scrape::Counter(const char* name, const char* help, double value,
                     const prometheus::Labels& labels) {
  prometheus::BuildCounter().Name(name).Help(help).Register(registry_).Add(labels).Increment(value);
}

HttpServer::Response Scrape::Finish(const prometheus::Registry* lasting) const {
  const prometheus::TextSerializer serializer;
  std::string text = serializer.Serialize(registry_.Collect());
  if (lasting != nullptr) text += serializer.Serialize(lasting->Collect());
  return {.body = std::move(text), .type = "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace lockstep
