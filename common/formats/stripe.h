#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace lockstep {

// A slice of a tensor along one dim. Of every `period` elements in row-major order, it holds the
// `width` elements that start at `begin`.
struct Stripe {
  // Elements that are consecutive both in the slice and in the tensor.
  struct Span {
    int64_t in_slice = 0;
    int64_t in_tensor = 0;
    int64_t length = 0;
  };

  // Returns where the slice's element `index` lies in the tensor.
  int64_t InTensor(int64_t index) const { return index / width * period + begin + index % width; }

  // Returns where the elements [first, first + count) of the slice lie in the tensor.
  std::vector<Span> Spans(int64_t first, int64_t count) const {
    std::vector<Span> spans;
    for (int64_t at = first; at < first + count; at += spans.back().length) {
      spans.push_back({at, InTensor(at), std::min(width - at % width, first + count - at)});
    }
    return spans;
  }

  // The number of the slice's elements that lie before the tensor's element `index`.
  int64_t Before(int64_t index) const {
    return index / period * width + std::clamp<int64_t>(index % period - begin, 0, width);
  }

  bool operator==(const Stripe&) const = default;

  int64_t period = 1;
  int64_t begin = 0;
  int64_t width = 1;
};

}  // namespace lockstep
