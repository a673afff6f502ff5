// The state that the stand-ins of one process share. All of it must be used under a Lock.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "tests/dry_gpu/board.h"

namespace lockstep::dry_gpu {

// A vector clock: for each stream, how many of its pieces of work are known to precede some moment.
using Clock = std::map<const CUstream_st*, int64_t>;

// A point in a stream.
struct Mark {
  int64_t KnownOf(const CUstream_st* stream) const {
    return clock.contains(stream) ? clock.at(stream) : 0;
  }
  // Moves this point so that it comes after `other`.
  void Follow(const Mark& other);

  Clock clock;
  // Kernels take no time, so the point is reached once this many of the process's NCCL groups have
  // ended.
  int64_t groups = 0;
};

}  // namespace lockstep::dry_gpu

// CUDA's handles point to types of these names.
struct CUgraph_st {
  cudaStreamCaptureMode mode;
  pid_t thread;
  unsigned long long id;  // NOLINT(google-runtime-int)
  size_t nodes = 0;
  std::vector<CUstream_st*> streams = {};
  std::vector<std::vector<lockstep::dry_gpu::Call>> groups = {};
};

struct CUstream_st {
  int device = 0;
  lockstep::dry_gpu::Mark end = {};
  CUgraph_st* capture = nullptr;
};

namespace lockstep::dry_gpu {

// What the process has done in one step.
struct Counts {
  int64_t launches = 0;
  int64_t waits = 0;
  int64_t graph_launches = 0;
  // This counts only the connections for point-to-point messages, not those for collectives.
  int64_t new_connections = 0;
  int64_t bytes_between_hosts = 0;
  std::map<std::string, int64_t> launches_by_operator = {};
};

struct Gpu {
  std::mutex mutex;
  // The default stream of each device that has a context.
  std::map<int, CUstream_st> default_streams;
  CUgraph_st* capture = nullptr;
  // The latest point that the host has seen the device reach.
  Mark seen;
  int64_t groups = 0;
  // When the host learned of the end of each group.
  std::vector<int64_t> ends = {0};
  // A sticky error, which every later call returns.
  cudaError_t broken = cudaSuccess;
  int64_t reserved_bytes = 0;
  int64_t peak_reserved_bytes = 0;
  Counts counts;
};

Gpu& gpu();

class Lock : public std::unique_lock<std::mutex> {
 public:
  Lock() : unique_lock(gpu().mutex) {}

  // Waits with the lock released. A long wait for a rank that has queued nothing is a finding.
  void Await(const std::function<bool()>& is_over);
  // Waits until a mark is reached. The mark is copied, as other threads may move it meanwhile.
  cudaError_t AwaitMark(Mark awaited);
};

struct ThisThread {
  int device = 0;
  cudaError_t error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  // The stream of the thread's last launch, until the spy takes it.
  CUstream_st* launched = nullptr;
};

ThisThread& this_thread();

// Keeps an error for cudaGetLastError, and returns it.
cudaError_t Fail(cudaError_t error);

// Resolves a stream handle, which may be any of CUDA's names for the default stream. It also
// creates the context of the thread's device.
CUstream_st& StreamOf(cudaStream_t stream);

bool IsReached(const Mark& mark);

// Queues a piece of work.
cudaError_t Launch(CUstream_st& stream);
// Makes the stream wait for a group of NCCL calls. During a capture, the group is only stored in
// the graph.
void QueueGroup(CUstream_st& stream, const std::vector<Call>& group);

// A call that CUDA forbids to a thread during a capture is a finding.
void CheckNoCapture(const char* call);

}  // namespace lockstep::dry_gpu
