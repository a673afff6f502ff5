#include "worker/engine/mesh/random_stream.h"

#include "worker/engine/kernels/kernels.h"

namespace lockstep {

void RandomStream::Fill(const std::vector<Run>& runs, Distribution of) {
  for (const Run& run : runs) {
    for (const Run& part : run.Unstriped()) FillRandom(part.values, part.first, key_, of);
  }
  ++key_.counter;
}

}  // namespace lockstep
