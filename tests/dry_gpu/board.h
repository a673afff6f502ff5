// The board holds the NCCL calls of all ranks, in memory that they share. A process runs its groups
// of calls one at a time and in the order in which it made them, as would a GPU with room for only
// one NCCL kernel. A call ends once its counterparts are in the groups that the other processes are
// running.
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
  // The ranks of the caller and of its peer within the communicator.
  int rank = 0;
  int peer = 0;
  // The size of one rank's block. For a stall, which is an injected delay and not an NCCL call, it
  // is the value of Now() at which the stall ends.
  int64_t bytes = 0;
};

// The time in nanoseconds, on a clock that all processes share.
int64_t Now();

int NewCommunicator();
// Adds this process to a communicator. Returns false if another member uses the same GPU of the
// same host, which NCCL refuses.
bool Join(int communicator, int rank, int size, int device);
bool HaveAllJoined(int communicator);
bool IsOnOtherHost(int communicator, int member);

// Asks for the connection that `call` needs, and returns whether it is established. NCCL makes a
// connection at its first use, once the hosts at both ends have asked for it.
bool Connect(const Call& call);

// Queues a group of calls, and returns how many groups this process has queued. A mismatch or a
// deadlock is a finding.
int64_t Push(std::span<const Call> group);
// How many of this process's groups have ended.
int64_t Finished();
// Describes a call of this process that waits for a live rank which has nothing queued. Returns an
// empty string if there is no such call.
std::string Unanswered();

}  // namespace lockstep::dry_gpu
