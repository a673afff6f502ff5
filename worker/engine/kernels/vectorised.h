#pragma once

// The compiler vectorises a function, with all that it calls, for every instruction set named, and
// the loader picks one.
#if defined(__x86_64__) && !defined(__clang__)
#define VECTORISED \
  [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define VECTORISED
#endif
