#include "worker/engine/kernels/kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <limits>

#include "worker/engine/kernels/loops.h"

#ifdef LOCKSTEP_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace lockstep {
namespace {

// Calls `run` with the loops of the tensor's device, unless there is nothing to compute.
template <typename Run>
void OnDeviceOf(const at::Tensor& tensor, Run run) {
  TORCH_CHECK(tensor.is_contiguous(), "our kernels take contiguous tensors");
  if (tensor.is_meta() || tensor.numel() == 0) return;
#ifdef LOCKSTEP_CUDA
  if (tensor.is_cuda()) {
    run(CudaLoops{c10::cuda::getCurrentCUDAStream().stream()});
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return;
  }
#endif
  TORCH_CHECK(tensor.is_cpu(), "this build has no kernels for ", tensor.device());
  run(CpuLoops());
}

bool IsFloatOrDouble(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble;
}

// Rounding may carry a draw up to the bound that it must stay below.
void KeepBelow(const at::Tensor& out, double bound) {
  const at::TensorOptions options = out.options().device(at::kCPU);
  const at::Tensor down = at::full({}, -std::numeric_limits<double>::infinity(), options);
  out.clamp_max_(at::full({}, bound, options).nextafter(down).item());
}

}  // namespace

void FillRandom(const at::Tensor& out, int64_t first, RandomKey key, Distribution of) {
  TORCH_CHECK(of.kind != Distribution::kIntegers || (of.a < of.b && of.b - of.a <= 0x1p32),
              "random integers need a range of 1 to 2^32 values");
  const at::Tensor drawn =
      IsFloatOrDouble(out) ? out : at::empty(out.sizes(), out.options().dtype(at::kDouble));
  OnDeviceOf(drawn, [&](auto loops) {
    if (drawn.scalar_type() == at::kFloat) {
      loops.FillRandom(drawn.data_ptr<float>(), drawn.numel(), first, key, of);
    } else {
      loops.FillRandom(drawn.data_ptr<double>(), drawn.numel(), first, key, of);
    }
  });
  if (!drawn.is_same(out)) out.copy_(drawn);
  if (of.kind == Distribution::kUniform && of.a < of.b) KeepBelow(out, of.b);
}

at::Tensor BlockSquares(const at::Tensor& values) {
  const at::Tensor reals = IsFloatOrDouble(values) ? values : values.to(at::kDouble);
  at::Tensor sums =
      at::empty({(reals.numel() + kBlock - 1) / kBlock}, reals.options().dtype(at::kDouble));
  OnDeviceOf(reals, [&](auto loops) {
    if (reals.scalar_type() == at::kFloat) {
      loops.BlockSquares(reals.const_data_ptr<float>(), reals.numel(), sums.data_ptr<double>());
    } else {
      loops.BlockSquares(reals.const_data_ptr<double>(), reals.numel(), sums.data_ptr<double>());
    }
  });
  return sums;
}

void AddExactly(const at::Tensor& terms, const at::Tensor& words) {
  OnDeviceOf(terms, [&](auto loops) {
    loops.AddExactly(terms.const_data_ptr<double>(), terms.numel(), words.data_ptr<int64_t>());
  });
}

at::Tensor Roots(const at::Tensor& words) {
  at::Tensor roots = at::empty({words.size(0)}, words.options().dtype(at::kDouble));
  OnDeviceOf(words, [&](auto loops) {
    loops.Roots(words.const_data_ptr<int64_t>(), roots.numel(), roots.data_ptr<double>());
  });
  return roots;
}

void AddFingerprint(const at::Tensor& values, int64_t first, const at::Tensor& sum) {
  OnDeviceOf(values, [&](auto loops) {
    const auto run = [&]<typename Bits>(Bits) {
      loops.Fingerprint(static_cast<const Bits*>(values.const_data_ptr()), values.numel(), first,
                        static_cast<uint64_t*>(sum.data_ptr()));
    };
    switch (values.element_size()) {
      case 1:
        return run(uint8_t{});
      case 2:
        return run(uint16_t{});
      case 4:
        return run(uint32_t{});
      case 8:
        return run(uint64_t{});
      default:
        TORCH_CHECK(false, "a tensor of ", values.scalar_type(), " has no fingerprint");
    }
  });
}

void AddSketch(const at::Tensor& values, int64_t first, std::span<double, kSketchSize> sums) {
  const at::Tensor reals = (IsFloatOrDouble(values) ? values : values.to(at::kDouble)).cpu();
  if (reals.scalar_type() == at::kFloat) {
    CpuLoops().Sketch(reals.const_data_ptr<float>(), reals.numel(), first, sums.data());
  } else {
    CpuLoops().Sketch(reals.const_data_ptr<double>(), reals.numel(), first, sums.data());
  }
}

}  // namespace lockstep
