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

// Serves the streaming RPCs that send the newest state of something whenever it changes. Each
// stream has a topic: a job's id for WatchJob, and a worker's name for Register. One thread serves
// all streams, and reads a stream's state only when its topic is notified. Thread-safe. It must
// outlive the gRPC server.
class StateStreams {
 public:
  // Where a stream gets its messages. All three functions are called on this object's thread.
  template <typename Message>
  struct Source {
    // Returns the current state, which is sent unless it equals the last one. An error ends the
    // stream.
    std::function<absl::StatusOr<Message>()> read;
    // Whether the stream ends after this message.
    std::function<bool(const Message&)> is_last = [](const Message&) { return false; };
    // Is called if the client goes away.
    std::function<void()> on_cancel = [] {};
  };

  StateStreams() : thread_(&StateStreams::ServeDueStreams, this) {}
  ~StateStreams();

  // Starts a stream, and returns the reactor that the RPC's handler must return.
  template <typename Message>
  grpc::ServerWriteReactor<Message>* Open(const std::string& topic, Source<Message> source) {
    auto* stream = new Stream<Message>(*this, topic, std::move(source));
    const absl::MutexLock lock(mutex_);
    topics_[topic].insert(stream);
    due_.insert(stream);
    return stream;
  }

  // Makes the streams of these topics read their state again. It does not wait for that.
  void Notify(const std::set<std::string>& topics);
  void NotifyAll();

 private:
  // Only `thread_` finishes or deletes a stream, so it may use one without holding the mutex.
  class AnyStream {
   public:
    explicit AnyStream(std::string topic) : topic(std::move(topic)) {}
    virtual ~AnyStream() = default;
    virtual void Refresh() = 0;

    const std::string topic;
    // `mutex_` guards these three.
    bool is_writing = false;
    bool is_cancelled = false;
    bool is_done = false;
  };

  template <typename Message>
  class Stream final : public AnyStream, public grpc::ServerWriteReactor<Message> {
   public:
    Stream(StateStreams& streams, std::string topic, Source<Message> source)
        : AnyStream(std::move(topic)), streams_(streams), source_(std::move(source)) {}

    void Refresh() override {
      if (has_finished_) return;
      if (streams_.IsCancelled(*this)) {
        source_.on_cancel();
        return End(grpc::Status::CANCELLED);
      }
      if (sent_ && source_.is_last(*sent_)) return End(grpc::Status::OK);
      absl::StatusOr<Message> next = source_.read();
      if (!next.ok()) return End(ToRpc(next.status()));
      if (sent_ && google::protobuf::util::MessageDifferencer::Equals(*next, *sent_)) return;
      streams_.Change(*this, [&] { is_writing = true; });
      this->StartWrite(&sent_.emplace(*std::move(next)));
    }

    void OnWriteDone(bool is_sent) override {
      streams_.Change(*this, [&] {
        is_writing = false;
        is_cancelled = is_cancelled || !is_sent;
      });
    }

    void OnCancel() override {
      streams_.Change(*this, [&] { is_cancelled = true; });
    }

    void OnDone() override {
      streams_.Change(*this, [&] { is_done = true; });
    }

   private:
    void End(const grpc::Status& status) {
      has_finished_ = true;
      this->Finish(status);
    }

    StateStreams& streams_;
    const Source<Message> source_;
    std::optional<Message> sent_;
    bool has_finished_ = false;
  };

  void ServeDueStreams();
  // Changes a stream's flags under the mutex, and makes the stream due.
  void Change(AnyStream& stream, absl::FunctionRef<void()> change);
  bool IsCancelled(const AnyStream& stream);

  absl::Mutex mutex_;
  std::map<std::string, std::set<AnyStream*>> topics_;
  // The streams that `thread_` must look at.
  std::set<AnyStream*> due_;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace lockstep
