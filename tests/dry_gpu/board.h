// The NCCL calls of all ranks, in memory that they share. A process runs its groups of calls one at
// a time, in the order in which it made them, as a GPU with room for one NCCL kernel would. A call
// ends when its counterparts are in the groups that the other processes are running.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace lockstep::dry_gpu {

struct Call {
  enum Kind : uint8_t { kSend, kReceive, kAllGather, kAllReduce, kReduceScatter, kStall };

  bool is_message() const { return kind == kSend || kind == kReceive; }

  Kind kind = kSend;
  int dtype = 0;
  int communicator = 0;
  // Places within the communicator.
  int rank = 0;
  int peer = 0;
  // Of one rank's block. A stall is no call of NCCL, and this is the Now at which it ends.
  int64_t bytes = 0;
};

// Nanoseconds, alike in all processes.
int64_t Now();

int NewCommunicator();
// False if another member has the same GPU of the same host, which NCCL refuses.
bool Join(int communicator, int rank, int size, int device);
bool HaveAllJoined(int communicator);
bool IsOnOtherHost(int communicator, int member);

// NCCL makes a connection at its first use, for which the hosts at both ends must have asked.
// Asks for that of a call, and says whether it stands.
bool Connect(const Call& call);

// Queues a group, and returns how many this process has queued. A mismatch or a deadlock is a
// finding.
int64_t Push(std::span<const Call> group);
// How many of this process's groups have ended.
int64_t Finished();
// The call of this process that waits for a live rank with nothing queued; empty if there is none.
std::string Unanswered();

}  // namespace lockstep::dry_gpu
