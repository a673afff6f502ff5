// Our kernels on a GPU, over raw memory. Each call queues them on the current stream, and a call
// with many segments takes one launch for every kSegmentsPerLaunch.
#pragma once

#include <cstdint>
#include <span>

#include "worker/engine/kernels/rows.h"

namespace lockstep {

// As a Stripe. The default leaves every index as it is.
struct IndexMap {
  LOCKSTEP_FORMULA int64_t InTensor(int64_t index) const {
    return width == period ? index : index / width * period + begin + index % width;
  }

  int64_t period = 1;
  int64_t begin = 0;
  int64_t width = 1;
};

// Consecutive elements in the device's memory. Where their values count, an element of 2 bytes is a
// bf16, one of 4 an fp32 and one of 8 an fp64.
struct Segment {
  void* data = nullptr;
  int64_t size = 0;
  // Element i is number map.InTensor(first + i) of its tensor.
  int64_t first = 0;
  IndexMap map = {};
  int32_t element_bytes = 4;
  // The results of Measure to which it adds, or -1.
  int32_t fingerprint = -1;
  int32_t norm = -1;
};

// As many as fit in a kernel's 4 KiB of parameters.
inline constexpr int kSegmentsPerLaunch = 62;
// A segment's sketch comes as this many terms.
inline constexpr int kSketchTerms = 256;

class GpuKernels {
 public:
  virtual ~GpuKernels() = default;

  // Element i gets the draw number out.first + outer.InTensor(out.map.InTensor(i)).
  virtual void FillRandom(const Segment& out, IndexMap outer, RandomKey key,
                          Distribution of) const = 0;
  // `words` has a sum of exact_sum.h for each norm.
  virtual void Measure(std::span<const Segment> segments, uint64_t* fingerprints,
                       int64_t* words) const = 0;
  virtual void Roots(const int64_t* words, int64_t sums, double* roots) const = 0;
  // `terms` is [segments, kSketchTerms, kSketchSize].
  virtual void Sketch(std::span<const Segment> segments, double* terms) const = 0;
  virtual void Scale(std::span<const Segment> segments, const double* factor) const = 0;
  // Copies each segment to `flat` from its `first` on. One with no data gives zeros.
  virtual void Pack(std::span<const Segment> segments, float* flat) const = 0;
  // Each row has `width` elements.
  virtual void RunRows(const RowKernel& kernel, int64_t rows, int64_t width) const = 0;
};

}  // namespace lockstep
