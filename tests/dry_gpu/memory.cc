// Device memory is addresses with nothing behind them: it costs nothing, and the host cannot touch
// it.
#include "tests/dry_gpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <format>
#include <utility>

#include "tests/dry_gpu/gpu.h"
#include "tests/dry_gpu/races.h"
#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {
namespace {

constexpr size_t kAddresses = size_t{1} << 42;
constexpr size_t kPage = size_t{2} << 20;

struct Block {
  size_t bytes;
  int device;  // -1 for pinned memory of the host.
};

char* first_address = nullptr;
size_t used_addresses = 0;
thread_local std::string next_read;

std::map<const char*, Block>& Blocks() {
  static auto& blocks = *new std::map<const char*, Block>;
  return blocks;
}

bool IsOfDevice(const void* address) {
  return first_address != nullptr &&
         reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(first_address) <
             kAddresses;
}

const Block* BlockAround(const void* begin, size_t bytes) {
  auto found = Blocks().upper_bound(static_cast<const char*>(begin));
  if (found-- == Blocks().begin()) return nullptr;
  return static_cast<const char*>(begin) + bytes <= found->first + found->second.bytes
             ? &found->second
             : nullptr;
}

void ReserveAddresses() {
  void* memory =
      mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) Find("set-up", "cannot reserve the device's addresses");
  first_address = static_cast<char*>(memory);
  struct sigaction action = {};
  // Any other fault recurs as the handler returns, and then ends the process as usual.
  action.sa_flags = static_cast<int>(SA_SIGINFO | SA_RESETHAND);
  action.sa_sigaction = [](int /*signal*/, siginfo_t* facts, void* /*context*/) {
    if (IsOfDevice(facts->si_addr))
      Find("host access to device memory", std::format("at {}", facts->si_addr));
  };
  sigaction(SIGSEGV, &action, nullptr);
}

size_t Capacity() { return static_cast<size_t>(settings().mib) << 20; }

}  // namespace

void CheckOnDevice(const void* begin, size_t bytes, const char* user) {
  const Block* block = BlockAround(begin, bytes);
  if (bytes > 0 && (block == nullptr || block->device != this_thread().device))
    Find("device access to other memory",
         std::format("{} was given {} bytes at {}", user, bytes, begin));
}

void SetNextRead(const void* value, size_t bytes) {
  next_read.assign(static_cast<const char*>(value), bytes);
}

STAND_IN cudaError_t cudaMalloc(void** address, size_t bytes) {
  const Lock lock;
  CheckNoCapture("cudaMalloc");
  if (first_address == nullptr) ReserveAddresses();
  if (gpu().reserved_bytes + bytes > Capacity()) return Fail(cudaErrorMemoryAllocation);
  // A gap follows each block, and no address is given out twice.
  char* begin =
      first_address + std::exchange(used_addresses, used_addresses + (bytes / kPage + 2) * kPage);
  Blocks()[begin] = {bytes, StreamOf(nullptr).device};
  gpu().reserved_bytes += static_cast<int64_t>(bytes);
  gpu().peak_reserved_bytes = std::max(gpu().peak_reserved_bytes, gpu().reserved_bytes);
  *address = begin;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaFree(void* address) {
  if (address == nullptr) return cudaSuccess;
  const cudaError_t error = cudaDeviceSynchronize();
  const Lock lock;
  gpu().reserved_bytes -=
      static_cast<int64_t>(Blocks().extract(static_cast<char*>(address)).mapped().bytes);
  return error;
}

STAND_IN cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  const Lock lock;
  *unused = (*total = Capacity()) - gpu().reserved_bytes;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  const Lock lock;
  CheckNoCapture("cudaHostAlloc");
  StreamOf(nullptr);
  if (posix_memalign(address, 4096, bytes) != 0) return Fail(cudaErrorMemoryAllocation);
  Blocks()[static_cast<char*>(*address)] = {bytes, -1};
  return cudaSuccess;
}

STAND_IN cudaError_t cudaFreeHost(void* address) {
  const Lock lock;
  Blocks().erase(static_cast<char*>(address));
  std::free(address);
  return cudaSuccess;
}

STAND_IN cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* facts, const void* address) {
  const Lock lock;
  const Block* block = BlockAround(address, 1);
  *facts = {};
  if (block == nullptr) return cudaSuccess;
  facts->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  facts->device = std::max(block->device, 0);
  facts->devicePointer = const_cast<void*>(address);
  return cudaSuccess;
}

STAND_IN cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                                     cudaMemcpyKind /*kind*/, cudaStream_t handle) {
  const Lock lock;
  CUstream_st& stream = StreamOf(handle);
  // LibTorch waits for any other copy with the host, and that wait fails as it would on a GPU.
  if (stream.capture != nullptr && !IsOfDevice(from) && BlockAround(from, bytes) != nullptr)
    Find("broken capture", "each launch would copy from the same pinned memory");
  const cudaError_t error = Launch(stream);
  for (const Access access : {Access{from, bytes, false}, Access{to, bytes, true}}) {
    if (!IsOfDevice(access.begin)) continue;
    CheckOnDevice(access.begin, bytes, "cudaMemcpyAsync");
    Touch(stream, access);
  }
  if (IsOfDevice(to)) return error;
  std::memset(to, 0, bytes);
  std::exchange(next_read, {}).copy(static_cast<char*>(to), bytes);
  return error;
}

STAND_IN cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

STAND_IN cudaError_t cudaMemsetAsync(void* to, int /*value*/, size_t bytes, cudaStream_t handle) {
  const Lock lock;
  CheckOnDevice(to, bytes, "cudaMemsetAsync");
  const cudaError_t error = Launch(StreamOf(handle));
  Touch(StreamOf(handle), {to, bytes, true});
  return error;
}

STAND_IN cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

}  // namespace lockstep::dry_gpu
