// The interface of our GPU kernels, over raw memory. Each call queues its work on the current
// stream. A call with many segments takes one launch for every kSegmentsPerLaunch of them.
#pragma once

#include <cstdint>
#include <span>

#include "worker/engine/kernels/rows.h"

namespace lockstep {

// Maps an index within a slice to the index in the whole tensor. The fields are those of a Stripe,
// in a type that device code can use. The default maps every index to itself.
struct IndexMap {
  LOCKSTEP_FORMULA int64_t InTensor(int64_t index) const {
    return width == period ? index : index / width * period + begin + index % width;
  }

  int64_t period = 1;
  int64_t begin = 0;
  int64_t width = 1;
};

// Consecutive elements in the device's memory. A kernel that needs their values takes elements of 2
// bytes as bf16, of 4 as fp32 and of 8 as fp64.
struct Segment {
  void* data = nullptr;
  int64_t size = 0;
  // Element i has the index map.InTensor(first + i) in the whole tensor.
  int64_t first = 0;
  IndexMap map = {};
  int32_t element_bytes = 4;
  // The indices of the fingerprint and of the norm to which Measure adds the segment; -1 for none.
  int32_t fingerprint = -1;
  int32_t norm = -1;
};

// This many segments fit in the 4 KiB that CUDA allows for a kernel's parameters.
inline constexpr int kSegmentsPerLaunch = 62;
// Sketch returns each segment's sketch as this many partial sketches, which the caller adds up.
inline constexpr int kSketchTerms = 256;

// Each method is the GPU's part of the corresponding function in kernels.h or fused.h.
class GpuKernels {
 public:
  virtual ~GpuKernels() = default;

  // Element i gets the random value with the index out.first + outer.InTensor(out.map.InTensor(i)).
  virtual void FillRandom(const Segment& out, IndexMap outer, RandomKey key,
                          Distribution of) const = 0;
  // Adds each segment to its fingerprint, and its squares to its norm. `words` holds one exact sum
  // (see exact_sum.h) for each norm.
  virtual void Measure(std::span<const Segment> segments, uint64_t* fingerprints,
                       int64_t* words) const = 0;
  virtual void Roots(const int64_t* words, int64_t sums, double* roots) const = 0;
  // Writes `terms`, which has the shape [segments, kSketchTerms, kSketchSize].
  virtual void Sketch(std::span<const Segment> segments, double* terms) const = 0;
  virtual void Scale(std::span<const Segment> segments, const double* factor) const = 0;
  // Copies each segment into `flat` at the offset `first`. A segment with null data writes zeros.
  virtual void Pack(std::span<const Segment> segments, float* flat) const = 0;
  // Runs `kernel` on `rows` rows of `width` elements.
  virtual void RunRows(const RowKernel& kernel, int64_t rows, int64_t width) const = 0;
};

}  // namespace lockstep
