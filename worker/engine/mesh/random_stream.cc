#include "worker/engine/mesh/random_stream.h"

#include "worker/engine/kernels/kernels.h"

namespace lockstep {

void RandomStream::Fill(const DistributedTensor& tensor, Distribution of) {
  for (const Run& run : tensor.Runs()) FillRandom(run.values, run.first, key_, of);
  ++key_.counter;
}

}  // namespace lockstep
