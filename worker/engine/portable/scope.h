// Switches a thread to portable arithmetic, whose bits depend on neither the processor nor the
// number of threads.
//
// The switch is a key of LibTorch's dispatcher that lies between autograd and the CPU's kernels. So
// every operator passes it, whether a graph, a composite operator, a backward formula or the
// optimizer calls it. There it either gets our kernel, or is known to be exact in LibTorch, or
// throws an error that names it.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

// LibTorch reserves this key for a library that we do not use.
#define PORTABLE_KEY Fake

namespace lockstep {

inline constexpr c10::DispatchKey kPortableKey = c10::DispatchKey::PORTABLE_KEY;

// The thread computes portably while this exists, if `is_on`. Its tensors must be on the CPU.
class PortableScope {
 public:
  explicit PortableScope(bool is_on = true)
      : guard_(is_on ? c10::DispatchKeySet(kPortableKey) : c10::DispatchKeySet()) {}

  static bool IsOn() { return c10::impl::tls_is_dispatch_key_included(kPortableKey); }

 private:
  c10::impl::IncludeDispatchKeyGuard guard_;
};

}  // namespace lockstep
