#include "worker/engine/device/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <mimalloc.h>

#include <atomic>

namespace lockstep {
namespace {

// Each block starts with its size, in a header that keeps the data aligned.
constexpr size_t kHeaderBytes = c10::gAlignment;

std::atomic<int64_t> held_bytes = 0;
std::atomic<int64_t> peak_bytes = 0;

void Release(void* data) {
  if (data == nullptr) return;
  void* block = static_cast<char*>(data) - kHeaderBytes;
  held_bytes -= *static_cast<int64_t*>(block);
  mi_free(block);
}

class CpuAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, Release, c10::kCPU};
    const auto bytes = static_cast<int64_t>(size);
    void* block = bytes < 0 ? nullptr : mi_malloc_aligned(size + kHeaderBytes, c10::gAlignment);
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "out of memory: a tensor needs ", size,
                     " bytes; use a larger cut.data or mesh.shard");
    *static_cast<int64_t*>(block) = bytes;
    const int64_t held = held_bytes += bytes;
    int64_t peak = peak_bytes;
    while (peak < held && !peak_bytes.compare_exchange_weak(peak, held)) {
    }
    void* data = static_cast<char*>(block) + kHeaderBytes;
    return {data, data, Release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return Release; }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

}  // namespace

void InstallCpuAllocator() {
  mi_option_set(mi_option_purge_delay, -1);
  static CpuAllocator allocator;
  c10::SetCPUAllocator(&allocator, /*priority=*/1);
}

int64_t PeakCpuTensorBytes() { return peak_bytes; }

int64_t CpuTensorBytes() { return held_bytes; }

}  // namespace lockstep
