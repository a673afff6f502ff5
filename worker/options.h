#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/net/access.h"

namespace lockstep {

// The worker's flags. An empty value means the default that `lockstep-worker --help` states.
struct WorkerOptions {
  Access access;
  std::string state_dir;
  std::string cache_dir;
  std::string stored_files;
  int64_t cache_bytes = 100'000'000'000;
  // Each entry has the form NAME=DIR.
  std::vector<std::string> data_roots;
  std::string name;
  std::string address;
  std::string interface;
  std::string device;
  std::optional<int> slots;
  std::string http;
};

}  // namespace lockstep
