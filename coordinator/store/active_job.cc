#include "coordinator/store/active_job.h"

#include "absl/strings/ascii.h"
#include "common/log.h"
#include "google/protobuf/util/time_util.h"

namespace lockstep {

v1::Event& ActiveJob::AddEvent(v1::Event::Kind kind, std::string_view text, const v1::Run* run) {
  is_dirty = true;
  v1::Event& event = events.emplace_back();
  *event.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  event.set_kind(kind);
  event.set_text(text);
  if (run != nullptr) {
    event.set_run(run->name());
    event.set_attempt(run->attempts());
    event.set_step(run->step());
  }
  LogEvent(absl::AsciiStrToLower(v1::Event::Kind_Name(kind)), text,
           {{"job", job.id()}, {"team", job.team()}, {"run", event.run()}});
  return event;
}

}  // namespace lockstep
