// NOLINTBEGIN(bugprone-suspicious-include)
#include "worker/engine/kernels/cuda/loops.cu"
#include "worker/engine/kernels/cuda/rows.cu"
// NOLINTEND(bugprone-suspicious-include)
