// The daemons' log, on standard error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

enum class LogFormat : uint8_t { kText, kJson };

// Call once. It applies to all that goes through Abseil's LOG.
void StartLog(LogFormat format);

// Logs what happened, with fields by which to search for it. Empty ones are left out.
void LogEvent(std::string_view event, std::string_view message,
              const std::vector<std::pair<std::string, std::string>>& fields);

}  // namespace lockstep
