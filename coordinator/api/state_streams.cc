#include "coordinator/api/state_streams.h"

namespace lockstep {

StateStreams::~StateStreams() {
  {
    const absl::MutexLock lock(mutex_);
    is_closing_ = true;
  }
  thread_.join();
}

void StateStreams::Notify(const std::set<std::string>& topics) {
  if (topics.empty()) return;
  const absl::MutexLock lock(mutex_);
  for (const std::string& topic : topics) {
    if (const auto found = topics_.find(topic); found != topics_.end())
      due_.insert(found->second.begin(), found->second.end());
  }
}

void StateStreams::NotifyAll() {
  const absl::MutexLock lock(mutex_);
  for (const auto& [topic, streams] : topics_) due_.insert(streams.begin(), streams.end());
}

void StateStreams::ServeDueStreams() {
  const auto has_work = [&] { return !due_.empty() || (is_closing_ && topics_.empty()); };
  // The streams that are due take turns, so that a busy one cannot keep the others waiting.
  for (AnyStream* last = nullptr;;) {
    std::unique_ptr<AnyStream> done;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      if (due_.empty()) return;
      const auto next = due_.upper_bound(last);
      last = due_.extract(next == due_.end() ? due_.begin() : next).value();
      if (last->is_writing) continue;
      if (last->is_done) {
        done.reset(last);
        topics_[last->topic].erase(last);
        if (topics_[last->topic].empty()) topics_.erase(last->topic);
      }
    }
    if (!done) last->Refresh();
  }
}

void StateStreams::Change(AnyStream& stream, absl::FunctionRef<void()> change) {
  const absl::MutexLock lock(mutex_);
  change();
  due_.insert(&stream);
}

bool StateStreams::IsCancelled(const AnyStream& stream) {
  const absl::MutexLock lock(mutex_);
  return stream.is_cancelled;
}

}  // namespace lockstep
