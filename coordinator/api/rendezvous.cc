#include "coordinator/api/rendezvous.h"

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace lockstep {

void Rendezvous::Open(const std::string& attempt) {
  const absl::MutexLock lock(mutex_);
  stores_.try_emplace(attempt);
}

void Rendezvous::Close(const std::string& attempt) {
  const absl::MutexLock lock(mutex_);
  stores_.erase(attempt);
  changed_.SignalAll();
}

absl::Status Rendezvous::Set(const std::string& attempt, const std::string& key,
                             const std::string& value) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(Store * store, Find(attempt));
  return Put(*store, key, value);
}

absl::StatusOr<std::string> Rendezvous::Get(const std::string& attempt, const std::string& key,
                                            absl::Duration wait) {
  const absl::Time deadline = absl::Now() + wait;
  const absl::MutexLock lock(mutex_);
  do {
    ASSIGN_OR_RETURN(const Store* store, Find(attempt));
    if (store->values.contains(key)) return store->values.at(key);
  } while (!changed_.WaitWithDeadline(&mutex_, deadline));
  return absl::NotFoundError(absl::StrCat("the key ", key, " is not set"));
}

absl::StatusOr<std::string> Rendezvous::Add(const std::string& attempt, const std::string& key,
                                            int64_t amount) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(Store * store, Find(attempt));
  int64_t count = 0;
  if ((store->values.contains(key) && !absl::SimpleAtoi(store->values.at(key), &count)) ||
      __builtin_add_overflow(count, amount, &count)) {
    return BadInput("the key ", key, " does not hold a counter with room for ", amount);
  }
  RETURN_IF_ERROR(Put(*store, key, absl::StrCat(count)));
  return absl::StrCat(count);
}

absl::StatusOr<Rendezvous::Store*> Rendezvous::Find(const std::string& attempt) {
  const auto found = stores_.find(attempt);
  if (found != stores_.end()) return &found->second;
  return absl::AbortedError(absl::StrCat("attempt ", attempt, " is over"));
}

absl::Status Rendezvous::Put(Store& store, const std::string& key, const std::string& value) {
  constexpr size_t kMaxBytes = 256 << 20;
  store.bytes_written += key.size() + value.size();
  if (store.bytes_written > kMaxBytes) {
    return absl::ResourceExhaustedError("an attempt may write 256 MiB to its rendezvous");
  }
  store.values[key] = value;
  changed_.SignalAll();
  return absl::OkStatus();
}

}  // namespace lockstep
