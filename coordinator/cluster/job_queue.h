#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "coordinator/store/active_job.h"

namespace lockstep {

// Whether `a` gets slots before `b`: it has the higher priority, or else was queued earlier.
bool IsAhead(const ActiveJob& a, const ActiveJob& b);

// The unfinished jobs, running or waiting, in the order in which they get slots. References to a
// job are valid until it is removed. Not thread-safe.
class JobQueue {
 public:
  // Callers may change the jobs, but must leave the list itself alone.
  std::list<ActiveJob>& jobs() { return jobs_; }
  const std::list<ActiveJob>& jobs() const { return jobs_; }
  // Returns null for a job that is not in the queue.
  ActiveJob* Find(const std::string& id);
  // Returns the `JobRecord.turn` that puts a job behind all others of its priority.
  int64_t NextTurn() const;

  // Replaces the whole queue.
  void Assign(std::vector<ActiveJob> jobs);
  ActiveJob& Insert(ActiveJob active);
  // Does nothing for a job that is not in the queue.
  void Remove(const std::string& id);
  void RemoveIf(absl::FunctionRef<bool(const ActiveJob&)> should_remove);

 private:
  std::list<ActiveJob> jobs_;
  absl::flat_hash_map<std::string, ActiveJob*> by_id_;
};

}  // namespace lockstep
