#include "tests/dry_gpu/board.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <format>
#include <set>
#include <vector>

#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {
namespace {

constexpr int kMostMembers = 64;
constexpr int64_t kDepth = 1 << 16;

struct Entry {
  Call call;
  int64_t group;
  bool has_ended;
};

struct Queue {
  Entry& operator[](int64_t index) { return entries[index % kDepth]; }

  // The calls of the running group that have not ended.
  std::vector<Entry*> Running() {
    std::vector<Entry*> running;
    for (int64_t i = head; i < tail && (*this)[i].group == finished; ++i) {
      if (!(*this)[i].has_ended) running.push_back(&(*this)[i]);
    }
    return running;
  }

  pid_t process;
  size_t host;
  int device;
  int64_t head, tail, pushed, finished;
  std::array<Entry, kDepth> entries;
};

struct Group {
  int size;
  uint64_t joined, in_collectives;
  // For each member: the index of its queue, and a bit for each peer that it has asked to send to
  // or to receive from.
  std::array<int, kMostMembers> queues;
  std::array<std::array<uint64_t, kMostMembers>, 2> connections;
};

// The file is sparse, and starts as zeros.
struct Board {
  pthread_mutex_t mutex;
  int queue_count, group_count;
  std::array<Group, 1 << 13> groups;
  std::array<Queue, 1 << 10> queues;
};

Board& OpenBoard() {
  const int file = open((settings().folder + "/board").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || flock(file, LOCK_EX) != 0) Find("set-up", "cannot open the board");
  const bool is_new = lseek(file, 0, SEEK_END) == 0;
  void* memory = ftruncate(file, sizeof(Board)) == 0
                     ? mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
  if (memory == MAP_FAILED) Find("set-up", "cannot map the board");
  Board& board = *static_cast<Board*>(memory);
  if (is_new) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    // A rank may be killed while it holds the lock.
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&board.mutex, &kind);
  }
  flock(file, LOCK_UN);
  close(file);
  return board;
}

uint64_t Bit(int member) { return uint64_t{1} << member; }
uint64_t Everyone(const Group& group) { return ~uint64_t{0} >> (kMostMembers - group.size); }

std::string Describe(const Call& call) {
  constexpr std::array kNames = {"send",       "receive",        "all-gather",
                                 "all-reduce", "reduce-scatter", "stall"};
  return std::format("rank {}'s {} of {} bytes of type {}{} in communicator {}", call.rank,
                     kNames.at(call.kind), call.bytes, call.dtype,
                     call.is_message() ? std::format(" with rank {}", call.peer) : "",
                     call.communicator);
}

// Gives access to the board, and holds its lock meanwhile.
class Locked {
 public:
  Locked() {
    if (pthread_mutex_lock(&board_.mutex) == EOWNERDEAD) pthread_mutex_consistent(&board_.mutex);
  }
  Locked(const Locked&) = delete;
  ~Locked() { pthread_mutex_unlock(&board_.mutex); }

  Board* operator->() { return &board_; }

  int OwnIndex() {
    static const int kIndex = board_.queue_count++;
    return kIndex;
  }
  Queue& Own() { return board_.queues.at(OwnIndex()); }
  Queue& QueueOf(int communicator, int member) {
    return board_.queues[board_.groups[communicator].queues[member]];
  }

  // The other members that must take part in a call.
  std::vector<int> PeersOf(const Call& call) const {
    if (call.is_message()) return {call.peer};
    std::vector<int> peers;
    for (int member = 0;
         call.kind != Call::kStall && member < board_.groups[call.communicator].size; ++member) {
      if (member != call.rank) peers.push_back(member);
    }
    return peers;
  }

  // Returns the member's matching call, or null if the member is not running one.
  Entry* Counterpart(const Call& call, int member) {
    for (Entry* entry : QueueOf(call.communicator, member).Running()) {
      const Call& other = entry->call;
      if (other.kind == Call::kStall || other.communicator != call.communicator ||
          other.is_message() != call.is_message())
        continue;
      if (call.is_message() && (other.kind == call.kind || other.peer != call.rank)) continue;
      if (other.bytes != call.bytes || other.dtype != call.dtype ||
          (!call.is_message() && other.kind != call.kind))
        Find("misordered NCCL calls", std::format("{} meets {}", Describe(call), Describe(other)));
      return entry;
    }
    return nullptr;
  }

  // Ends every call that can end, starting from the queue of one process, and then looks for a
  // deadlock.
  void Advance(Queue& first) {
    std::set<Queue*> changed = {&first};
    std::set<Queue*> seen;
    while (!changed.empty()) {
      Queue& queue = *changed.extract(changed.begin()).value();
      seen.insert(&queue);
      for (Entry* entry : queue.Running()) Match(*entry, changed);
      if (queue.head == queue.tail || !queue.Running().empty()) continue;
      while (queue.head < queue.tail && queue[queue.head].group == queue.finished) ++queue.head;
      ++queue.finished;
      changed.insert(&queue);
    }
    std::set<Queue*> cleared;
    for (Queue* queue : seen) FindCycle(*queue, {}, cleared);
  }

 private:
  struct Wait {
    Queue* queue;
    const Call* call;
  };

  void Match(Entry& entry, std::set<Queue*>& changed) {
    const Call& call = entry.call;
    if (call.kind == Call::kStall && Now() < call.bytes) return;
    const std::vector<int> peers = PeersOf(call);
    std::vector<Entry*> meeting = {&entry};
    for (const int peer : peers) {
      if (meeting.emplace_back(Counterpart(call, peer)) == nullptr) return;
    }
    for (Entry* each : meeting) each->has_ended = true;
    for (const int peer : peers) changed.insert(&QueueOf(call.communicator, peer));
  }

  void FindCycle(Queue& queue, std::vector<Wait> path, std::set<Queue*>& cleared) {
    if (cleared.contains(&queue)) return;
    if (const auto start = std::ranges::find(path, &queue, &Wait::queue); start != path.end()) {
      std::string text;
      std::set<int> communicators;
      for (const Wait& wait : std::span(start, path.end())) {
        text += (text.empty() ? "" : " waits behind ") + Describe(*wait.call);
        communicators.insert(wait.call->communicator);
      }
      Find(communicators.size() == 1 ? "misordered NCCL calls"
                                     : "hang with one NCCL kernel at a time",
           text);
    }
    path.push_back({&queue, nullptr});
    for (const Entry* entry : queue.Running()) {
      path.back().call = &entry->call;
      for (const int peer : PeersOf(entry->call)) {
        if (Counterpart(entry->call, peer) == nullptr)
          FindCycle(QueueOf(entry->call.communicator, peer), path, cleared);
      }
    }
    cleared.insert(&queue);
  }

  static Board& Shared() {
    static Board& board = OpenBoard();
    return board;
  }

  Board& board_ = Shared();
};

}  // namespace

int64_t Now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int NewCommunicator() { return Locked()->group_count++; }

bool Join(int communicator, int rank, int size, int device) {
  Locked board;
  Queue& own = board.Own();
  own.process = getpid();
  own.host = std::hash<std::string>()(settings().host);
  own.device = device;
  Group& group = board->groups.at(communicator);
  for (int member = 0; member < size; ++member) {
    const Queue& other = board.QueueOf(communicator, member);
    if ((group.joined & Bit(member)) != 0 && other.host == own.host && other.device == device)
      return false;
  }
  group.size = size;
  group.queues.at(rank) = board.OwnIndex();
  group.joined |= Bit(rank);
  return true;
}

bool HaveAllJoined(int communicator) {
  Locked board;
  return board->groups[communicator].joined == Everyone(board->groups[communicator]);
}

bool IsOnOtherHost(int communicator, int member) {
  Locked board;
  return board.QueueOf(communicator, member).host != board.Own().host;
}

bool Connect(const Call& call) {
  Locked board;
  Group& group = board->groups[call.communicator];
  if (!call.is_message()) return (group.in_collectives |= Bit(call.rank)) == Everyone(group);
  group.connections[call.kind][call.rank] |= Bit(call.peer);
  return (group.connections[1 - call.kind][call.peer] & Bit(call.rank)) != 0;
}

int64_t Push(std::span<const Call> group) {
  Locked board;
  Queue& own = board.Own();
  if (own.tail - own.head + std::ssize(group) > kDepth)
    Find("set-up", "too many NCCL calls are queued");
  for (const Call& call : group) own[own.tail++] = {call, own.pushed, false};
  if (own.pushed++ == own.finished) board.Advance(own);
  return own.pushed;
}

int64_t Finished() {
  Locked board;
  Queue& own = board.Own();
  if (own.head < own.tail && own[own.head].call.kind == Call::kStall) board.Advance(own);
  return own.finished;
}

std::string Unanswered() {
  Locked board;
  for (const Entry* entry : board.Own().Running()) {
    for (const int peer : board.PeersOf(entry->call)) {
      const Queue& other = board.QueueOf(entry->call.communicator, peer);
      if (other.head == other.tail && kill(other.process, 0) == 0) return Describe(entry->call);
    }
  }
  return "";
}

}  // namespace lockstep::dry_gpu
