#include "client/profile.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "common/io/json.h"
#include "common/proto_time.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::StatusOr<std::string> Events(const v1::Timeline& timeline, absl::Time origin) {
  std::string text =
      absl::StrFormat(R"({"ph":"M","name":"process_name","pid":%1$d,"args":{"name":"rank %2$d"}})",
                      timeline.rank() + 1, timeline.rank());
  std::vector<std::string> names;
  for (const std::string& name : timeline.names()) names.push_back(Json(name).dump());
  const int64_t offset = absl::ToInt64Nanoseconds(FromProto(timeline.origin()) - origin);
  const auto microseconds = [](int64_t nanoseconds) {
    return static_cast<double>(nanoseconds) / 1e3;
  };
  for (int span = 0; span < timeline.name_indexes_size(); ++span) {
    const size_t name = timeline.name_indexes(span);
    if (name >= names.size() || span >= std::min(timeline.starts_size(), timeline.durations_size()))
      return absl::DataLossError("the profile is damaged");
    absl::StrAppendFormat(
        &text, ",\n{\"ph\":\"X\",\"name\":%s,\"pid\":%d,\"tid\":%d,\"ts\":%.3f,\"dur\":%.3f}",
        names[name], timeline.rank() + 1, timeline.rank() + 1,
        microseconds(offset + timeline.starts(span)), microseconds(timeline.durations(span)));
  }
  return text;
}

}  // namespace

absl::Status WriteProfile(Connection& connection, const std::string& id, const std::string& run,
                          const Path& path) {
  absl::StatusOr<v1::Timeline> timeline = connection.Timeline(id, run, 0);
  RETURN_IF_ERROR(timeline.status());
  // Another rank may have begun a little earlier, and Perfetto drops times below 0.
  const absl::Time origin = FromProto(timeline->origin()) - absl::Hours(1);
  ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(path));
  for (int rank = 0; !absl::IsFailedPrecondition(timeline.status());
       timeline = connection.Timeline(id, run, ++rank)) {
    RETURN_IF_ERROR(timeline.status());
    if (timeline->is_cut_short())
      std::cerr << "warning: the profile of rank " << rank << " ends early; take fewer steps\n";
    ASSIGN_OR_RETURN(const std::string events, Events(*timeline, origin));
    RETURN_IF_ERROR(file.Append((rank == 0 ? "{\"traceEvents\":[\n" : ",\n") + events));
  }
  RETURN_IF_ERROR(file.Append("]}\n"));
  return file.Commit();
}

}  // namespace lockstep
