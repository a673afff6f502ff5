#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <string>

#include "worker/engine/graph/signature.h"

namespace lockstep {

// Whether a shell pattern, in which * also matches dots, matches any name of the tensor.
inline bool Matches(const std::string& glob, const State& state) {
  const auto matches = [&](const std::string& name) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  };
  return matches(state.name) || std::ranges::any_of(state.aliases, matches);
}

}  // namespace lockstep
