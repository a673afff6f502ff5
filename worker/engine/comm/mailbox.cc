#include "worker/engine/comm/mailbox.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

// A wait begins by yielding, which keeps its core awake. After that it sleeps, each time for a
// fraction of the time that it has waited so far.
constexpr std::chrono::milliseconds kYieldingTime(2);
constexpr std::chrono::milliseconds kLongestSleep(10);
constexpr int kWaitToSleepRatio = 32;

// A range of bytes in the memory of one process.
struct ByteRange {
  char* address;
  size_t bytes;
};

// The queue of messages in one direction. The arrays of two are indexed by side.
struct MessageQueue {
  std::array<std::atomic<uint64_t>, 2> posted;
  std::atomic<uint64_t> delivered;
  std::atomic<bool> is_copying;
  std::array<std::array<ByteRange, 2>, Mailbox::kMostUnderWay> ranges;
};

struct MailboxEnd {
  pid_t process;
  char* mapping;
  // A random number. The end is alive if this can be read through `mapping` in `process`.
  uint64_t nonce;
};

// Copies between `here` and the address `there` of another process. `copy` is process_vm_readv or
// process_vm_writev. Returns whether all bytes were copied.
bool CopyBetweenProcesses(decltype(&process_vm_readv) copy, ByteRange here, pid_t process,
                          char* there) {
  // A call moves at most 2 GiB.
  for (size_t done = 0; done < here.bytes;) {
    const iovec local = {here.address + done, here.bytes - done};
    const iovec remote = {there + done, here.bytes - done};
    const ssize_t moved = copy(process, &local, 1, &remote, 1, 0);
    if (moved <= 0) return false;
    done += moved;
  }
  return true;
}

}  // namespace

struct Mailbox::Shared {
  // Reads or writes the nonce of an end through that end's own mapping.
  bool CopyNonce(decltype(&process_vm_readv) copy, int side, uint64_t& nonce) const {
    const MailboxEnd& end = ends[side];
    const auto offset =
        reinterpret_cast<const char*>(&end.nonce) - reinterpret_cast<const char*>(this);
    return CopyBetweenProcesses(copy, {reinterpret_cast<char*>(&nonce), sizeof(nonce)}, end.process,
                                end.mapping + offset);
  }

  std::array<MailboxEnd, 2> ends;
  std::array<MessageQueue, 2> queues;  // Indexed by the sender's side.
};

// Keeps the tensor of a message alive.
class Mailbox::PendingMessage {
 public:
  PendingMessage(std::shared_ptr<const Mailbox> mailbox, int sender, uint64_t count,
                 at::Tensor values)
      : mailbox_(std::move(mailbox)), sender_(sender), count_(count), values_(std::move(values)) {}
  PendingMessage(const PendingMessage&) = delete;

  // If the message was not delivered, the other end may still copy it later. The tensor is then
  // leaked, so that its memory is never reused.
  ~PendingMessage() {
    if (!mailbox_->HasDelivered(sender_, count_)) values_.unsafeReleaseTensorImpl();
  }

  void Wait() const { mailbox_->Await(sender_, count_); }

 private:
  std::shared_ptr<const Mailbox> mailbox_;
  int sender_;
  uint64_t count_;
  at::Tensor values_;
};

Mailbox::Mailbox(const File& file, int64_t offset, int side, std::chrono::milliseconds timeout)
    : shared_(static_cast<Shared*>(
          mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), offset))),
      side_(side),
      timeout_(timeout) {
  static_assert(sizeof(Shared) <= kBytes && std::atomic<uint64_t>::is_always_lock_free);
  if (shared_ == MAP_FAILED) throw std::bad_alloc();
  std::random_device entropy;
  shared_->ends[side] = {getpid(), reinterpret_cast<char*>(shared_),
                         std::uniform_int_distribution<uint64_t>(1)(entropy)};
}

Mailbox::~Mailbox() { munmap(shared_, kBytes); }

bool Mailbox::IsPeerAlive() const {
  uint64_t found = 0;
  return shared_->CopyNonce(process_vm_readv, 1 - side_, found) &&
         found == shared_->ends[1 - side_].nonce;
}

bool Mailbox::CanAccessPeer() const {
  uint64_t same = shared_->ends[1 - side_].nonce;
  return IsPeerAlive() && shared_->CopyNonce(process_vm_writev, 1 - side_, same);
}

std::function<void()> Mailbox::Post(int sender, const at::Tensor& values) {
  TORCH_CHECK(values.is_non_overlapping_and_dense(), "a message must be contiguous");
  MessageQueue& queue = shared_->queues[sender];
  const uint64_t index = queue.posted[side_];
  if (index >= kMostUnderWay) Await(sender, index - kMostUnderWay + 1);
  queue.ranges[index % kMostUnderWay][side_] = {static_cast<char*>(values.data_ptr()),
                                                values.nbytes()};
  const auto message =
      std::make_shared<PendingMessage>(shared_from_this(), sender, index + 1, values);
  ++queue.posted[side_];
  return [message] { message->Wait(); };
}

bool Mailbox::HasDelivered(int sender, uint64_t count) const {
  return shared_->queues[sender].delivered >= count;
}

void Mailbox::Await(int sender, uint64_t count) const {
  Clock::time_point since = Clock::now();
  while (!HasDelivered(sender, count)) {
    if (TryToDeliver(sender)) {
      since = Clock::now();
    } else if (const Clock::duration waited = Clock::now() - since; waited < kYieldingTime) {
      std::this_thread::yield();
    } else {
      TORCH_CHECK(IsPeerAlive() || HasDelivered(sender, count), "another rank has ended");
      TORCH_CHECK(waited < timeout_, "another rank did not answer in ", timeout_.count(), " ms");
      std::this_thread::sleep_for(
          std::min<Clock::duration>(waited / kWaitToSleepRatio, kLongestSleep));
    }
  }
}

bool Mailbox::TryToDeliver(int sender) const {
  MessageQueue& queue = shared_->queues[sender];
  const auto is_due = [&] {
    const uint64_t next = queue.delivered;
    return next < queue.posted[0] && next < queue.posted[1];
  };
  if (!is_due() || queue.is_copying.exchange(true)) return false;
  const absl::Cleanup unlock = [&] { queue.is_copying = false; };
  if (!is_due()) return false;
  const ByteRange here = queue.ranges[queue.delivered % kMostUnderWay][side_];
  const ByteRange there = queue.ranges[queue.delivered % kMostUnderWay][1 - side_];
  TORCH_CHECK(here.bytes == there.bytes, "one rank has ", here.bytes,
              " bytes for a message, and the other ", there.bytes);
  // If the peer has ended, an unrelated process may have been given its id.
  TORCH_CHECK(IsPeerAlive(), "another rank has ended");
  TORCH_CHECK(CopyBetweenProcesses(sender == side_ ? process_vm_writev : process_vm_readv, here,
                                   shared_->ends[1 - side_].process, there.address),
              "cannot copy a message between two ranks: ", std::strerror(errno));
  ++queue.delivered;
  return true;
}

}  // namespace lockstep
