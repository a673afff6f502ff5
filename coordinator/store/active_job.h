#pragma once

#include <string_view>
#include <vector>

#include "lockstep/v1/record.pb.h"

namespace lockstep {

// The coordinator's working copy of a job. It is changed in memory, and then saved by JobStore.
struct ActiveJob {
  v1::Job job;
  // What the API does not show: the job's attempts and its place in the queue.
  v1::JobRecord record = {};
  // The events that have not been saved yet.
  std::vector<v1::Event> events = {};
  // Whether this copy has changes that must be saved.
  bool is_dirty = false;
  // Whether watchers must hear of a change that is saved already, or that needs no saving.
  bool needs_notification = false;

  // Whether the job was cancelled or has failed, so that its ranks are being killed for good.
  bool stopping() const { return job.cancel_requested() || !job.error().empty(); }
  v1::Run& RunOf(const v1::AttemptRecord& attempt) { return *job.mutable_runs(attempt.run()); }

  // Adds an event to the job's history and logs it. The event is about `run` if one is given.
  v1::Event& AddEvent(v1::Event::Kind kind, std::string_view text, const v1::Run* run = nullptr);
};

}  // namespace lockstep
