#pragma once

// Makes the compiler build a function, with all that it calls inlined, once for each instruction
// set named. The loader picks the version that suits the processor.
#if defined(__x86_64__) && !defined(__clang__)
#define VECTORISED \
  [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define VECTORISED
#endif
