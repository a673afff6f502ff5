// Quantities as text for people.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "google/protobuf/timestamp.pb.h"

namespace lockstep {

inline std::string BytesText(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 10'000 ? absl::StrFormat("%.1f MiB", mebibytes)
                            : absl::StrFormat("%.1f GiB", mebibytes / 1024);
}

inline std::string MillisecondsText(double seconds) {
  return absl::StrFormat("%.1f ms", 1e3 * seconds);
}

inline std::string TimeText(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

}  // namespace lockstep
