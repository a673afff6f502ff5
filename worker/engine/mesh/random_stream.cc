#include "worker/engine/mesh/random_stream.h"

#include "worker/engine/kernels/kernels.h"

namespace lockstep {

void RandomStream::Fill(const std::vector<ElementRange>& ranges, Distribution of) {
  for (const ElementRange& range : ranges) {
    for (const ElementRange& part : range.Unstriped())
      FillRandom(part.values, part.first, key_, of);
  }
  ++key_.counter;
}

}  // namespace lockstep
