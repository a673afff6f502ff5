#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/net/rpc.h"
#include "google/protobuf/util/message_differencer.h"
#include "grpcpp/support/server_callback.h"

namespace lockstep {

// The server's streams that send the newest state of something whenever it changes. One thread
// serves them all, and only when there is news of their topic. Thread-safe. It must outlive the
// server.
class Feeds {
 public:
  // All three are called on the feeds' thread.
  template <typename Message>
  struct Source {
    // An error ends the stream.
    std::function<absl::StatusOr<Message>()> read;
    std::function<bool(const Message&)> is_last = [](const Message&) { return false; };
    // For a client that has gone.
    std::function<void()> on_cancel = [] {};
  };

  Feeds() : thread_(&Feeds::Pump, this) {}
  ~Feeds();

  template <typename Message>
  grpc::ServerWriteReactor<Message>* Open(const std::string& topic, Source<Message> source) {
    auto* stream = new Stream<Message>(*this, topic, std::move(source));
    const absl::MutexLock lock(mutex_);
    topics_[topic].insert(stream);
    due_.insert(stream);
    return stream;
  }

  void Announce(const std::set<std::string>& topics);
  void AnnounceAll();

 private:
  // Only the feeds' thread finishes or deletes one, so it is alive whenever that thread has it.
  class Feed {
   public:
    explicit Feed(std::string topic) : topic(std::move(topic)) {}
    virtual ~Feed() = default;
    virtual void Refresh() = 0;

    const std::string topic;
    // Under the mutex.
    bool is_writing = false;
    bool is_cancelled = false;
    bool is_done = false;
  };

  template <typename Message>
  class Stream final : public Feed, public grpc::ServerWriteReactor<Message> {
   public:
    Stream(Feeds& feeds, std::string topic, Source<Message> source)
        : Feed(std::move(topic)), feeds_(feeds), source_(std::move(source)) {}

    void Refresh() override {
      if (has_finished_) return;
      if (feeds_.IsCancelled(*this)) {
        source_.on_cancel();
        return End(grpc::Status::CANCELLED);
      }
      if (sent_ && source_.is_last(*sent_)) return End(grpc::Status::OK);
      absl::StatusOr<Message> next = source_.read();
      if (!next.ok()) return End(ToRpc(next.status()));
      if (sent_ && google::protobuf::util::MessageDifferencer::Equals(*next, *sent_)) return;
      feeds_.Change(*this, [&] { is_writing = true; });
      this->StartWrite(&sent_.emplace(*std::move(next)));
    }

    void OnWriteDone(bool is_sent) override {
      feeds_.Change(*this, [&] {
        is_writing = false;
        is_cancelled = is_cancelled || !is_sent;
      });
    }

    void OnCancel() override {
      feeds_.Change(*this, [&] { is_cancelled = true; });
    }

    void OnDone() override {
      feeds_.Change(*this, [&] { is_done = true; });
    }

   private:
    void End(const grpc::Status& status) {
      has_finished_ = true;
      this->Finish(status);
    }

    Feeds& feeds_;
    const Source<Message> source_;
    std::optional<Message> sent_;
    bool has_finished_ = false;
  };

  void Pump();
  // Changes a feed's flags, and has it looked at again.
  void Change(Feed& feed, absl::FunctionRef<void()> change);
  bool IsCancelled(const Feed& feed);

  absl::Mutex mutex_;
  std::map<std::string, std::set<Feed*>> topics_;
  std::set<Feed*> due_;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace lockstep
