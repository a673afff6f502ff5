// Streams, events, and the capture and launch of graphs.
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "tests/dry_gpu/gpu.h"
#include "tests/dry_gpu/settings.h"

struct CUevent_st {
  int device = 0;
  lockstep::dry_gpu::Mark mark = {};
  int64_t recorded_at = 0;
  CUgraph_st* capture = nullptr;
};

namespace lockstep::dry_gpu {
namespace {

std::vector<CUstream_st*>& MadeStreams() {
  static auto& streams = *new std::vector<CUstream_st*>;
  return streams;
}

// LibTorch turns this error into the message that a user would get.
cudaError_t WaitInCapture() { return Fail(cudaErrorStreamCaptureUnsupported); }

cudaError_t Query(const Mark& mark) {
  if (gpu().broken != cudaSuccess) return Fail(gpu().broken);
  if (!IsReached(mark)) return cudaErrorNotReady;
  gpu().seen.Follow(mark);
  return cudaSuccess;
}

void CheckNotCaptured(const CUevent_st& event, const char* call) {
  if (event.capture != nullptr)
    Find("broken capture", std::string(call) + " was given one of its events");
  CheckNoCapture(call);
}

}  // namespace

STAND_IN cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                                  int /*priority*/) {
  const Lock lock;
  *stream = MadeStreams().emplace_back(new CUstream_st{StreamOf(nullptr).device});
  return cudaSuccess;
}

STAND_IN cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock;
  return Query(StreamOf(stream).end);
}

STAND_IN cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock;
  const CUstream_st& stream = StreamOf(handle);
  return stream.capture != nullptr ? WaitInCapture() : lock.AwaitMark(stream.end);
}

STAND_IN cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  if (gpu().capture != nullptr) return WaitInCapture();
  Mark all = StreamOf(nullptr).end;
  for (const CUstream_st* stream : MadeStreams()) all.Follow(stream->end);
  return lock.AwaitMark(all);
}

STAND_IN cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const Lock lock;
  *event = new CUevent_st{StreamOf(nullptr).device};
  return cudaSuccess;
}

STAND_IN cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}

STAND_IN cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Lock lock;
  const CUstream_st& stream = StreamOf(handle);
  if (stream.device != event->device) return Fail(cudaErrorInvalidResourceHandle);
  *event = {event->device, stream.end, Now(), stream.capture};
  return Fail(gpu().broken);
}

STAND_IN cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream,
                                              unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

STAND_IN cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock;
  CheckNotCaptured(*event, "cudaEventQuery");
  return Query(event->mark);
}

STAND_IN cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock;
  CheckNotCaptured(*event, "cudaEventSynchronize");
  return lock.AwaitMark(event->mark);
}

STAND_IN cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock;
  if (!IsReached(start->mark) || !IsReached(end->mark)) return Fail(cudaErrorNotReady);
  const auto time = [](const CUevent_st* event) {
    return std::max(event->recorded_at, gpu().ends[event->mark.groups]);
  };
  *milliseconds = static_cast<float>(time(end) - time(start)) / 1e6F;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event,
                                         unsigned /*flags*/) {
  const Lock lock;
  CUstream_st& stream = StreamOf(handle);
  if (event->recorded_at == 0) return cudaSuccess;
  if (event->capture != nullptr && event->capture != gpu().capture)
    Find("broken capture", "a stream waits for one of its events after its end");
  if (stream.capture != nullptr && event->capture == nullptr)
    Find("broken capture", "it waits for work outside itself");
  if (event->capture != nullptr && stream.capture == nullptr)
    (stream.capture = event->capture)->streams.push_back(&stream);
  stream.end.Follow(event->mark);
  return cudaSuccess;
}

STAND_IN cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, this_thread().capture_mode);
  return cudaSuccess;
}

STAND_IN cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned captures = 0;
  const Lock lock;
  if (&StreamOf(stream) != stream) return Fail(cudaErrorStreamCaptureUnsupported);
  gpu().capture = stream->capture =
      new CUgraph_st{.mode = mode, .thread = gettid(), .id = ++captures, .streams = {stream}};
  return cudaSuccess;
}

STAND_IN cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t* graph) {
  const Lock lock;
  *graph = std::exchange(gpu().capture, nullptr);
  for (CUstream_st* stream : (*graph)->streams) {
    if (origin->end.KnownOf(stream) < stream->end.KnownOf(stream))
      Find("broken capture", "it ends before the work of another stream");
    stream->capture = nullptr;
  }
  // The captured work has not run, so nothing can race with it.
  gpu().seen.Follow(origin->end);
  return cudaSuccess;
}

// NOLINTNEXTLINE(google-runtime-int)
STAND_IN cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                              unsigned long long* id, cudaGraph_t* graph,
                                              const cudaGraphNode_t** /*nodes*/,
                                              const cudaGraphEdgeData** /*edges*/, size_t* count) {
  const Lock lock;
  CUgraph_st* capture = StreamOf(stream).capture;
  *status = capture == nullptr ? cudaStreamCaptureStatusNone : cudaStreamCaptureStatusActive;
  if (id != nullptr) *id = capture == nullptr ? 0 : capture->id;
  if (graph != nullptr) *graph = capture;
  if (count != nullptr) *count = 0;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

STAND_IN cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/,
                                       size_t* count) {
  *count = graph->nodes;
  return cudaSuccess;
}

// NOLINTNEXTLINE(google-runtime-int)
STAND_IN cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                                   unsigned long long /*flags*/) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

// NOLINTNEXTLINE(google-runtime-int)
STAND_IN cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(runnable, graph, flags);
}

STAND_IN cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  const Lock lock;
  ++gpu().counts.graph_launches;
  for (const std::vector<Call>& group : reinterpret_cast<cudaGraph_t>(runnable)->groups)
    QueueGroup(StreamOf(stream), group);
  return Launch(StreamOf(stream));
}

}  // namespace lockstep::dry_gpu
