#include "tests/dry_gpu/gpu.h"

#include <unistd.h>

#include <algorithm>
#include <format>

#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {

void Mark::Follow(const Mark& other) {
  for (const auto& [stream, count] : other.clock) clock[stream] = std::max(clock[stream], count);
  groups = std::max(groups, other.groups);
}

Gpu& gpu() {
  static Gpu& only = *new Gpu;
  return only;
}

ThisThread& this_thread() {
  thread_local ThisThread state;
  return state;
}

cudaError_t Fail(cudaError_t error) {
  return error == cudaSuccess ? error : this_thread().error = error;
}

void Lock::Await(const std::function<bool()>& is_over) {
  const int64_t limit = Now() + int64_t{settings().patience} * 1'000'000'000;
  for (int pause = 20; !is_over(); pause = std::min(2 * pause, 5000)) {
    unlock();
    usleep(pause);
    lock();
    if (Now() < limit) continue;
    if (const std::string call = Unanswered(); !call.empty()) Find("unmatched NCCL call", call);
  }
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
cudaError_t Lock::AwaitMark(Mark awaited) {
  ++gpu().counts.waits;
  Await([&] { return gpu().broken != cudaSuccess || IsReached(awaited); });
  gpu().seen.Follow(awaited);
  return Fail(gpu().broken);
}

CUstream_st& StreamOf(cudaStream_t stream) {
  const int device = this_thread().device;
  CUstream_st& usual = gpu().default_streams.try_emplace(device, CUstream_st{device}).first->second;
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread ? usual
                                                                                          : *stream;
}

bool IsReached(const Mark& mark) {
  std::vector<int64_t>& ends = gpu().ends;
  if (mark.groups >= std::ssize(ends)) ends.resize(Finished() + 1, Now());
  return mark.groups < std::ssize(ends);
}

cudaError_t Launch(CUstream_st& stream) {
  if (stream.device != this_thread().device) return Fail(cudaErrorInvalidResourceHandle);
  if (gpu().capture != nullptr && gpu().capture->thread == gettid() && stream.capture == nullptr)
    Find("broken capture",
         "work on another stream would run once, and not when the graph is launched");
  ++stream.end.clock[&stream];
  this_thread().launched = &stream;
  if (stream.capture != nullptr) {
    ++stream.capture->nodes;
  } else {
    ++gpu().counts.launches;
    if (settings().watch != 0) ++gpu().counts.launches_by_operator[CurrentOperator()];
  }
  return Fail(gpu().broken);
}

void QueueGroup(CUstream_st& stream, const std::vector<Call>& group) {
  if (stream.capture != nullptr) return stream.capture->groups.push_back(group);
  stream.end.groups = gpu().groups = Push(group);
}

void CheckNoCapture(const char* call) {
  const CUgraph_st* capture = gpu().capture;
  const cudaStreamCaptureMode own = this_thread().capture_mode;
  if (capture == nullptr || capture->mode == cudaStreamCaptureModeRelaxed ||
      own == cudaStreamCaptureModeRelaxed)
    return;
  if (capture->thread == gettid() ||
      (capture->mode == cudaStreamCaptureModeGlobal && own == cudaStreamCaptureModeGlobal))
    Find("broken capture", std::format("{} is not allowed during one", call));
}

}  // namespace lockstep::dry_gpu
