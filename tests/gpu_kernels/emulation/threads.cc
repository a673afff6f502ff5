// Runs a block's threads as fibers, each until it meets a barrier. Even blocks run their threads in
// rising order and odd blocks in falling order, so that a missing barrier changes the result.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <vector>

namespace {

constexpr unsigned kWarp = 32;

struct Fiber {
  enum State : uint8_t { kReady, kAtBlockBarrier, kAtWarpBarrier, kEnded };

  ucontext_t context = {};
  std::array<char, 64 << 10> stack = {};
  State state = kReady;
  uint64_t offered = 0;
};

std::array<Fiber, 1024> fibers;
ucontext_t scheduler;
const std::function<void()>* body = nullptr;
// If a block's first thread meets no barrier, its other threads run as plain calls, which is
// faster.
bool has_barriers = false;
bool is_in_fiber = false;

void WaitAt(Fiber::State barrier) {
  if (!is_in_fiber) throw std::logic_error("the first thread skips a barrier that another meets");
  has_barriers = true;
  fibers[threadIdx.x].state = barrier;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

void Start(unsigned thread) {
  Fiber& fiber = fibers[thread];
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  fiber.context.uc_link = &scheduler;
  makecontext(&fiber.context, [] { (*body)(); }, 0);
  fiber.state = Fiber::kReady;
}

void Resume(unsigned thread) {
  threadIdx = thread;
  fibers[thread].state = Fiber::kEnded;
  is_in_fiber = true;
  swapcontext(&scheduler, &fibers[thread].context);
  is_in_fiber = false;
}

// If all fibers in `party` are at the barrier, makes them ready and returns true.
bool Release(std::span<Fiber> party, Fiber::State barrier) {
  if (std::ranges::count(party, barrier, &Fiber::state) < std::ssize(party)) return false;
  for (Fiber& fiber : party) fiber.state = Fiber::kReady;
  return true;
}

void RunBlock(bool falls) {
  const std::span block(fibers.data(), blockDim.x);
  has_barriers = false;
  Start(0);
  Resume(0);
  for (unsigned thread = 1; thread < block.size(); ++thread) {
    threadIdx = thread;
    has_barriers ? Start(thread) : (*body)();
  }
  for (bool has_moved = has_barriers; has_moved;) {
    for (unsigned i = 0; i < block.size(); ++i) {
      const unsigned thread = falls ? blockDim.x - 1 - i : i;
      if (block[thread].state == Fiber::kReady) Resume(thread);
    }
    has_moved = Release(block, Fiber::kAtBlockBarrier);
    for (size_t first = 0; first < block.size(); first += kWarp)
      has_moved |= Release(block.subspan(first, kWarp), Fiber::kAtWarpBarrier);
  }
  if (has_barriers && std::ranges::count(block, Fiber::kEnded, &Fiber::state) < std::ssize(block))
    throw std::logic_error("only some threads meet a barrier");
}

}  // namespace

void __syncthreads() { WaitAt(Fiber::kAtBlockBarrier); }  // NOLINT(bugprone-reserved-identifier)

uint64_t ShuffleDown(uint64_t bits, int distance) {
  const unsigned own = threadIdx.x;
  fibers[own].offered = bits;
  WaitAt(Fiber::kAtWarpBarrier);
  if (own % kWarp + distance < kWarp) bits = fibers[own + distance].offered;
  WaitAt(Fiber::kAtWarpBarrier);
  return bits;
}

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x * gridDim.y == 0 || blockDim.x % kWarp != 0 || blockDim.x > fibers.size())
    throw std::logic_error("no valid launch");
  body = &thread;
  for (unsigned block = 0; block < gridDim.x * gridDim.y; ++block) {
    blockIdx = {block % gridDim.x, block / gridDim.x};
    RunBlock(block % 2 == 1);
  }
}
