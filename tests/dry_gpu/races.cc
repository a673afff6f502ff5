#include "tests/dry_gpu/races.h"

#include <deque>
#include <format>

#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {
namespace {

// A transfer is checked against this many of the latest accesses by kernels.
constexpr size_t kRemembered = 256;

struct Past {
  Access access;
  const CUstream_st* stream;
  int64_t place;
};

bool Collide(const Access& one, const Access& other) {
  const auto begin = [](const Access& access) { return reinterpret_cast<uintptr_t>(access.begin); };
  return (one.writes || other.writes) && begin(one) < begin(other) + other.bytes &&
         begin(other) < begin(one) + one.bytes;
}

std::string Describe(const Access& access) {
  return std::format("a {} {} {} bytes", access.is_transfer ? "transfer" : "kernel",
                     access.writes ? "writes" : "reads", access.bytes);
}

void Check(const std::deque<Past>& earlier, const CUstream_st& stream, const Access& access) {
  for (const Past& past : earlier) {
    if (Collide(past.access, access) && stream.end.KnownOf(past.stream) < past.place &&
        gpu().seen.KnownOf(past.stream) < past.place)
      Find("race on a transfer's buffer",
           std::format("{} while {}", Describe(access), Describe(past.access)));
  }
}

}  // namespace

void Touch(const CUstream_st& stream, Access access) {
  static auto& transfers = *new std::deque<Past>;
  static auto& kernels = *new std::deque<Past>;
  if (access.bytes == 0 || settings().watch == 0) return;
  while (!transfers.empty() && gpu().seen.KnownOf(transfers[0].stream) >= transfers[0].place)
    transfers.pop_front();
  Check(transfers, stream, access);
  if (access.is_transfer) Check(kernels, stream, access);
  (access.is_transfer ? transfers : kernels)
      .push_back({access, &stream, stream.end.KnownOf(&stream)});
  if (kernels.size() > kRemembered) kernels.pop_front();
}

}  // namespace lockstep::dry_gpu
