#include "common/log.h"

#include <cstdio>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

using Line = nlohmann::ordered_json;

Line StartLine(absl::Time time, absl::LogSeverity severity, std::string_view message) {
  return {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone())},
          {"level", absl::AsciiStrToLower(absl::LogSeverityName(severity))},
          {"message", message}};
}

void Write(const Line& line) {
  std::fputs((line.dump(-1, ' ', false, Line::error_handler_t::replace) + "\n").c_str(), stderr);
}

class JsonSink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    Line line = StartLine(entry.timestamp(), entry.log_severity(), entry.text_message());
    line["source"] = absl::StrCat(entry.source_basename(), ":", entry.source_line());
    Write(line);
  }
};

// Never destroyed, as threads may log while the program exits.
JsonSink* json_sink = nullptr;

}  // namespace

void StartLog(LogFormat format) {
  absl::InitializeLog();
  const bool is_json = format == LogFormat::kJson;
  absl::SetStderrThreshold(is_json ? absl::LogSeverityAtLeast::kInfinity
                                   : absl::LogSeverityAtLeast::kInfo);
  if (!is_json) return;
  json_sink = new JsonSink;
  absl::AddLogSink(json_sink);
}

void LogEvent(std::string_view event, std::string_view message,
              const std::vector<std::pair<std::string, std::string>>& fields) {
  if (absl::MinLogLevel() > absl::LogSeverity::kInfo) return;
  if (json_sink == nullptr) {
    std::string text(event);
    for (const auto& [key, value] : fields) {
      if (!value.empty()) absl::StrAppend(&text, " ", key, "=", value);
    }
    // Escaping keeps a newline in a user's name from forging a line of the log.
    LOG(INFO) << absl::Utf8SafeCHexEscape(absl::StrCat(text, ": ", message));
    return;
  }
  Line line = StartLine(absl::Now(), absl::LogSeverity::kInfo, message);
  line["event"] = event;
  for (const auto& [key, value] : fields) {
    if (!value.empty()) line[key] = value;
  }
  Write(line);
}

}  // namespace lockstep
