#include "coordinator/api/state_streams.h"

namespace lockstep {

Feeds::~Feeds() {
  {
    const absl::MutexLock lock(mutex_);
    is_closing_ = true;
  }
  thread_.join();
}

void Feeds::Announce(const std::set<std::string>& topics) {
  if (topics.empty()) return;
  const absl::MutexLock lock(mutex_);
  for (const std::string& topic : topics) {
    if (const auto found = topics_.find(topic); found != topics_.end())
      due_.insert(found->second.begin(), found->second.end());
  }
}

void Feeds::AnnounceAll() {
  const absl::MutexLock lock(mutex_);
  for (const auto& [topic, feeds] : topics_) due_.insert(feeds.begin(), feeds.end());
}

void Feeds::Pump() {
  const auto has_work = [&] { return !due_.empty() || (is_closing_ && topics_.empty()); };
  // It goes round the feeds that are due, so that a busy one cannot keep the others waiting.
  for (Feed* last = nullptr;;) {
    std::unique_ptr<Feed> done;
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

void Feeds::Change(Feed& feed, absl::FunctionRef<void()> change) {
  const absl::MutexLock lock(mutex_);
  change();
  due_.insert(&feed);
}

bool Feeds::IsCancelled(const Feed& feed) {
  const absl::MutexLock lock(mutex_);
  return feed.is_cancelled;
}

}  // namespace lockstep
