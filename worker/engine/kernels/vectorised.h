// Builds a loop once for each instruction set, and runs the version that suits the processor. The
// compiler neither fuses nor reorders arithmetic, so all versions give the same bits.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#define TARGET_AVX2 gnu::target("avx2,fma,bmi2")
#define TARGET_AVX512 gnu::target("avx2,fma,bmi2,avx512f,avx512vl,avx512bw,avx512dq")

namespace lockstep {

enum class InstructionSet : uint8_t { kPlain, kAvx2, kAvx512 };

// Returns the widest set that the processor has. LibTorch's variable ATEN_CPU_CAPABILITY limits our
// kernels as it does its own.
inline InstructionSet ChosenInstructions() {
  static const InstructionSet kChosen = [] {
    const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
    const std::string_view limit = variable != nullptr ? variable : "";
    if (limit == "default" || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__builtin_cpu_supports("bmi2"))
      return InstructionSet::kPlain;
    return limit != "avx2" && __builtin_cpu_supports("avx512vl") &&
                   __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")
               ? InstructionSet::kAvx512
               : InstructionSet::kAvx2;
  }();
  return kChosen;
}

// These call `body` with all that it calls inlined. It is passed by value, so that the compiler
// knows that no store changes what it has captured.
template <typename Body>
[[gnu::flatten, gnu::noinline]] auto RunPlain(const Body body) {
  return body();
}

template <typename Body>
[[gnu::flatten, TARGET_AVX2]] auto RunWithAvx2(const Body body) {
  return body();
}

template <typename Body>
[[gnu::flatten, TARGET_AVX512]] auto RunWithAvx512(const Body body) {
  return body();
}

template <typename Body>
auto Vectorised(const Body& body) {
  const InstructionSet set = ChosenInstructions();
  return set == InstructionSet::kAvx512 ? RunWithAvx512(body)
         : set == InstructionSet::kAvx2 ? RunWithAvx2(body)
                                        : RunPlain(body);
}

}  // namespace lockstep
