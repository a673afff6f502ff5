#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/v1/record.pb.h"

namespace lockstep {

// All that the coordinator knows of an unfinished job, and the changes that concern it alone.
struct ActiveJob {
  v1::Job job;
  v1::JobRecord record = {};
  // Not stored yet.
  std::vector<v1::Event> events = {};
  // Whether it differs from what is stored.
  bool is_dirty = false;
  // Whether it has changed in a way that is stored already, or need not be.
  bool has_news = false;

  // Whether its ranks are being killed for good.
  bool stopping() const { return job.cancel_requested() || !job.error().empty(); }
  v1::Run& RunOf(const v1::AttemptRecord& attempt) { return *job.mutable_runs(attempt.run()); }

  // Adds an event of the job, or of one of its runs.
  v1::Event& Note(v1::Event::Kind kind, std::string_view text, const v1::Run* run = nullptr);
  // Fails the job too, unless the run is a probe. Keeps the first cause.
  void Fail(int run, std::string_view cause);
  // Tells why a run waits, if it still does.
  void Wait(int run, std::string_view reason);
  // Has the attempt killed. The first cause stays, unless a later one explains it.
  void Blame(v1::AttemptRecord& attempt, const v1::Failure& failure);
  // Has the attempt end as soon as it can without losing a step.
  void Pause(v1::AttemptRecord& attempt, std::string_view reason);
  void TakeProgress(v1::AttemptRecord& attempt, const v1::Report& report);
  // For an attempt that is over and did not finish: queues its run again, or fails the job.
  void Retry(const v1::AttemptRecord& attempt);
  // Makes the job final if it has no attempt, and has none to come.
  void FinishIfDone();
};

}  // namespace lockstep
