// Stand-ins for NCCL, which move no data. They put their calls on the board of board.h.
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "tests/dry_gpu/gpu.h"
#include "tests/dry_gpu/memory.h"
#include "tests/dry_gpu/races.h"
#include "tests/dry_gpu/settings.h"

struct ncclComm {
  int id;
  int rank;
  int size;
  std::set<std::pair<int, int>> connected = {};  // By kind of message and peer.
};

namespace lockstep::dry_gpu {
namespace {

struct OpenGroup {
  int depth = 0;
  cudaStream_t stream = nullptr;
  std::vector<Call> calls;
  std::vector<Access> buffers;
};

thread_local OpenGroup open_group;

size_t SizeOf(ncclDataType_t dtype) {
  const auto is = [&](std::initializer_list<ncclDataType_t> types) {
    return std::set(types).contains(dtype);
  };
  return is({ncclInt64, ncclUint64, ncclFloat64})   ? 8
         : is({ncclInt32, ncclUint32, ncclFloat32}) ? 4
         : is({ncclFloat16, ncclBfloat16})          ? 2
                                                    : 1;
}

// A collective goes round the ring of the members.
int64_t BytesBetweenHosts(const Call& call, int size) {
  if (call.kind == Call::kReceive ||
      !IsOnOtherHost(call.communicator, call.is_message() ? call.peer : (call.rank + 1) % size))
    return 0;
  if (call.kind == Call::kSend) return call.bytes;
  return call.kind == Call::kAllReduce ? 2 * call.bytes * (size - 1) / size
                                       : call.bytes * (size - 1);
}

ncclResult_t Add(Call::Kind kind, const void* from, const void* to, size_t count,
                 ncclDataType_t dtype, int peer, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * SizeOf(dtype);
  const Call call = {kind, dtype, comm->id, comm->rank, peer, static_cast<int64_t>(bytes)};
  ncclGroupStart();
  open_group.stream = stream;
  // A rank's message to itself needs nobody.
  if (!call.is_message() || peer != comm->rank) {
    const Lock lock;
    open_group.calls.push_back(call);
    gpu().counts.bytes_between_hosts += BytesBetweenHosts(call, comm->size);
    if (call.is_message() && comm->connected.emplace(kind, peer).second)
      ++gpu().counts.new_connections;
  }
  if (kind != Call::kReceive)
    open_group.buffers.push_back(
        {from, bytes * (kind == Call::kReduceScatter ? comm->size : 1), false, true});
  if (kind != Call::kSend)
    open_group.buffers.push_back(
        {to, bytes * (kind == Call::kAllGather ? comm->size : 1), true, true});
  return ncclGroupEnd();
}

}  // namespace

STAND_IN ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const int number = NewCommunicator();
  *id = {};
  std::memcpy(id->internal, &number, sizeof(number));
  return ncclSuccess;
}

STAND_IN ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  Lock lock;
  int number = 0;
  std::memcpy(&number, id.internal, sizeof(number));
  if (!Join(number, rank, size, this_thread().device)) return ncclInvalidUsage;
  lock.Await([&] { return HaveAllJoined(number); });
  *comm = new ncclComm{number, rank, size};
  return ncclSuccess;
}

STAND_IN ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                             ncclConfig_t* /*config*/) {
  return ncclCommInitRank(comm, size, id, rank);
}

STAND_IN ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* error) {
  return *error = ncclSuccess;
}

STAND_IN ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

STAND_IN ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

STAND_IN ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

STAND_IN ncclResult_t ncclGroupEnd() {
  if (--open_group.depth > 0 || open_group.calls.empty()) return ncclSuccess;
  const OpenGroup group = std::exchange(open_group, {});
  Lock lock;
  const int64_t limit = Now() + int64_t{settings().patience} * 1'000'000'000;
  lock.Await([&] {
    if (Now() > limit) Find("unmatched NCCL call", "the other end never asked for its connection");
    return std::ranges::count_if(group.calls, Connect) == std::ssize(group.calls);
  });
  CUstream_st& stream = StreamOf(group.stream);
  if (Launch(stream) != cudaSuccess) return ncclUnhandledCudaError;
  // The spy would count the operator's tensors among the accesses of a kernel.
  this_thread().launched = nullptr;
  for (const Access& buffer : group.buffers) {
    CheckOnDevice(buffer.begin, buffer.bytes, "NCCL");
    Touch(stream, buffer);
  }
  QueueGroup(stream, group.calls);
  return ncclSuccess;
}

STAND_IN ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t dtype, int peer,
                               ncclComm_t comm, cudaStream_t stream) {
  return Add(Call::kSend, from, nullptr, count, dtype, peer, comm, stream);
}

STAND_IN ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t dtype, int peer,
                               ncclComm_t comm, cudaStream_t stream) {
  return Add(Call::kReceive, nullptr, to, count, dtype, peer, comm, stream);
}

STAND_IN ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t dtype,
                                    ncclComm_t comm, cudaStream_t stream) {
  return Add(Call::kAllGather, from, to, count, dtype, 0, comm, stream);
}

STAND_IN ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t dtype,
                                    ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  return Add(Call::kAllReduce, from, to, count, dtype, 0, comm, stream);
}

STAND_IN ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count,
                                        ncclDataType_t dtype, ncclRedOp_t /*op*/, ncclComm_t comm,
                                        cudaStream_t stream) {
  return Add(Call::kReduceScatter, from, to, count, dtype, 0, comm, stream);
}

}  // namespace lockstep::dry_gpu
