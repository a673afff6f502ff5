// The daemons' log, on standard error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

enum class LogFormat : uint8_t { kText, kJson };

// Sets the format of LogEvent and of Abseil's LOG. Call it once, at the start of the program.
void StartLog(LogFormat format);

// Logs an event, with key-value fields by which to search for it. A field with an empty value is
// left out.
void LogEvent(std::string_view event, std::string_view message,
              const std::vector<std::pair<std::string, std::string>>& fields);

}  // namespace lockstep
