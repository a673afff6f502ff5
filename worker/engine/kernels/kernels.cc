#include "worker/engine/kernels/kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <vector>

#include "worker/engine/kernels/cpu_loops.h"
#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/parallel.h"
#include "worker/engine/kernels/registry.h"

namespace lockstep {
namespace {

using Arguments = std::vector<c10::IValue>;

// Returns the kernels for the tensor's GPU, or null if the tensor is on the CPU.
const GpuKernels* GpuOf(const at::Tensor& tensor) {
  const GpuKernels* kernels = GpuKernelsOf(tensor.device().type());
  TORCH_CHECK(kernels != nullptr || tensor.is_cpu(), "this build has no kernels for ",
              tensor.device());
  return kernels;
}

bool HasValues(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "our kernels take contiguous tensors");
  return !tensor.is_meta() && tensor.numel() > 0;
}

bool IsFloatOrDouble(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble;
}

at::Tensor AsReals(const at::Tensor& values) {
  return IsFloatOrDouble(values) ? values : values.to(at::kDouble);
}

template <typename Body>
void WithReals(const at::Tensor& reals, Body body) {
  reals.scalar_type() == at::kFloat ? body(reals.data_ptr<float>())
                                    : body(reals.data_ptr<double>());
}

IndexMap MapOf(const Stripe& stripe) { return {stripe.period, stripe.begin, stripe.width}; }

Segment SegmentOf(const Portion& portion) {
  return {portion.values.data_ptr(), portion.values.numel(), portion.first,
          MapOf(portion.stripe.value_or(Stripe())),
          static_cast<int32_t>(portion.values.element_size())};
}

std::vector<Stripe::Span> SpansOf(const Portion& portion) {
  const int64_t size = portion.values.numel();
  if (!portion.stripe) return {{portion.first, portion.first, size}};
  return portion.stripe->Spans(portion.first, size);
}

// Returns the tensors that a profile shows as the kernel's inputs.
Arguments ArgumentsOf(std::span<const Portion> portions) {
  Arguments arguments;
  for (const Portion& portion : portions) arguments.emplace_back(portion.values);
  return arguments;
}

// Keeps uniform values below their exclusive upper bound, which rounding may have reached.
void KeepBelow(const at::Tensor& out, double bound) {
  const at::TensorOptions options = out.options().device(at::kCPU);
  const at::Tensor down = at::full({}, -std::numeric_limits<double>::infinity(), options);
  out.clamp_max_(at::full({}, bound, options).nextafter(down).item());
}

// Splits elements [index, index + count) of the slice that `stripes` select into ranges that are
// consecutive in the whole tensor. For each range it calls `visit` with its offset in the output,
// which starts from `at`, its index in the whole tensor and its length.
template <typename Visit>
void ForEachRange(std::span<const Stripe> stripes, int64_t at, int64_t index, int64_t count,
                  const Visit& visit) {
  if (stripes.empty()) return visit(at, index, count);
  for (const Stripe::Span span : stripes[0].Spans(index, count))
    ForEachRange(stripes.subspan(1), at + span.in_slice - index, span.in_tensor, span.length,
                 visit);
}

void FillReals(const at::Tensor& out, int64_t first, RandomKey key, Distribution of,
               std::span<const Stripe> stripes) {
  if (const GpuKernels* gpu = GpuOf(out)) {
    const auto stripe = [&](size_t i) { return i < stripes.size() ? stripes[i] : Stripe(); };
    return gpu->FillRandom(SegmentOf({out, first, stripe(0)}), MapOf(stripe(1)), key, of);
  }
  WithReals(out, [&](auto* values) {
    ForEachRange(stripes, 0, 0, out.numel(), [&](int64_t at, int64_t index, int64_t count) {
      InParallel(count, 1, [&](int64_t begin, int64_t end) {
        CpuLoops().FillRandom(values + at + begin, end - begin, first + index + begin, key, of);
      });
    });
  });
}

void AddFingerprintOnCpu(const Portion& portion, uint64_t* sum) {
  const auto add = [&]<typename Bits>(Bits) {
    const auto* values = static_cast<const Bits*>(portion.values.const_data_ptr());
    for (const Stripe::Span span : SpansOf(portion)) {
      InParallel(span.length, 1, [&](int64_t begin, int64_t end) {
        uint64_t own = 0;
        CpuLoops().Fingerprint(values + (span.in_slice - portion.first) + begin, end - begin,
                               span.in_tensor + begin, &own);
        std::atomic_ref(*sum) += own;
      });
    }
  };
  const int64_t bytes = portion.values.element_size();
  if (bytes == 1) add(uint8_t{});
  if (bytes == 2) add(uint16_t{});
  if (bytes == 4) add(uint32_t{});
  if (bytes == 8) add(uint64_t{});
}

void AddSquaresOnCpu(const at::Tensor& reals, int64_t* words) {
  std::vector<double> sums((reals.numel() + kBlock - 1) / kBlock);
  WithReals(reals, [&](const auto* values) {
    InParallel(std::ssize(sums), kBlock, [&](int64_t begin, int64_t end) {
      CpuLoops().BlockSquares(values + begin * kBlock,
                              std::min(end * kBlock, reals.numel()) - begin * kBlock, &sums[begin]);
    });
  });
  CpuLoops().AddExactly(sums.data(), std::ssize(sums), words);
}

}  // namespace

void FillRandom(const at::Tensor& out, int64_t first, RandomKey key, Distribution of,
                std::span<const Stripe> stripes) {
  TORCH_CHECK(of.kind != Distribution::kIntegers || (of.a < of.b && of.b - of.a <= 0x1p32),
              "random integers need a range of 1 to 2^32 values");
  TORCH_CHECK(stripes.size() <= 2, "a random tensor can be sliced along at most two dims");
  if (!HasValues(out)) return;
  // LibTorch rounds an fp64 to 16 bits by way of fp32 too.
  const at::ScalarType wide = out.is_floating_point() ? at::kFloat : at::kDouble;
  const at::Tensor drawn =
      IsFloatOrDouble(out) ? out : at::empty(out.sizes(), out.options().dtype(wide));
  FillReals(drawn, first, key, of, stripes);
  if (!drawn.is_same(out)) out.copy_(drawn);
  if (of.kind == Distribution::kUniform && of.a < of.b) KeepBelow(out, of.b);
}

void AddMeasures(std::span<const Portion> portions, const at::Tensor& fingerprints,
                 const at::Tensor& words) {
  RECORD_FUNCTION("lockstep::measure", ArgumentsOf(portions));
  const GpuKernels* gpu = GpuOf(words.defined() ? words : fingerprints);
  auto* hashes = fingerprints.defined() ? static_cast<uint64_t*>(fingerprints.data_ptr()) : nullptr;
  int64_t* sums = words.defined() ? words.data_ptr<int64_t>() : nullptr;
  std::vector<Segment> segments;
  std::vector<at::Tensor> converted;
  for (const Portion& portion : portions) {
    if (!HasValues(portion.values)) continue;
    TORCH_CHECK(portion.values.element_size() <= 8, "a tensor of ", portion.values.scalar_type(),
                " has no fingerprint");
    const at::Tensor reals = sums != nullptr ? AsReals(portion.values) : portion.values;
    if (gpu == nullptr) {
      if (hashes != nullptr) AddFingerprintOnCpu(portion, hashes + portion.row);
      if (sums != nullptr) AddSquaresOnCpu(reals, sums + int64_t{portion.row} * kSumWords);
      continue;
    }
    segments.emplace_back(SegmentOf(portion)).fingerprint = hashes != nullptr ? portion.row : -1;
    if (!reals.is_same(portion.values))
      segments.push_back(SegmentOf({converted.emplace_back(reals)}));
    if (sums != nullptr) segments.back().norm = portion.row;
  }
  if (gpu != nullptr) gpu->Measure(segments, hashes, sums);
}

at::Tensor Roots(const at::Tensor& words) {
  at::Tensor roots = at::empty({words.size(0)}, words.options().dtype(at::kDouble));
  if (!HasValues(words)) return roots;
  RECORD_FUNCTION("lockstep::roots", Arguments{words});
  if (const GpuKernels* gpu = GpuOf(words)) {
    gpu->Roots(words.const_data_ptr<int64_t>(), roots.numel(), roots.data_ptr<double>());
  } else {
    CpuLoops().Roots(words.const_data_ptr<int64_t>(), roots.numel(), roots.data_ptr<double>());
  }
  return roots;
}

void AddFingerprint(const at::Tensor& values, int64_t first, const at::Tensor& sum) {
  const Portion portion = {values, first};
  if (HasValues(values)) AddMeasures({&portion, 1}, sum, {});
}

void AddSketches(std::span<const Portion> portions, const at::Tensor& sums) {
  RECORD_FUNCTION("lockstep::sketch", ArgumentsOf(portions));
  std::vector<Portion> on_gpu;
  for (Portion portion : portions) {
    if (!HasValues(portion.values)) continue;
    portion.values = AsReals(portion.values);
    if (GpuOf(portion.values) != nullptr) {
      on_gpu.push_back(portion);
      continue;
    }
    double* row = sums.data_ptr<double>() + int64_t{portion.row} * kSketchSize;
    WithReals(portion.values, [&](const auto* values) {
      for (const Stripe::Span span : SpansOf(portion))
        CpuLoops().Sketch(values + (span.in_slice - portion.first), span.length, span.in_tensor,
                          row);
    });
  }
  if (on_gpu.empty()) return;
  std::vector<Segment> segments(on_gpu.size());
  std::ranges::transform(on_gpu, segments.begin(), SegmentOf);
  const at::Tensor terms = at::empty({std::ssize(segments), kSketchTerms, kSketchSize},
                                     on_gpu[0].values.options().dtype(at::kDouble));
  GpuOf(terms)->Sketch(segments, terms.data_ptr<double>());
  const at::Tensor rows = terms.sum(1).cpu();
  for (int64_t i = 0; i < rows.size(0); ++i) sums[on_gpu[i].row].add_(rows[i]);
}

void Scale(std::span<const at::Tensor> tensors, const at::Tensor& factor) {
  RECORD_FUNCTION("lockstep::scale_", Arguments(tensors.begin(), tensors.end()));
  const GpuKernels* gpu = GpuOf(factor);
  if (gpu == nullptr && factor.item<double>() == 1) return;
  std::vector<Segment> segments;
  for (const at::Tensor& tensor : tensors) {
    if (gpu == nullptr || !IsFloatOrDouble(tensor)) {
      tensor.mul_(factor);
    } else if (HasValues(tensor)) {
      segments.push_back(SegmentOf({tensor}));
    }
  }
  if (gpu != nullptr) gpu->Scale(segments, factor.const_data_ptr<double>());
}

void Pack(std::span<const Portion> portions, const at::Tensor& flat) {
  RECORD_FUNCTION("lockstep::pack_", Arguments{flat});
  const GpuKernels* gpu = flat.scalar_type() == at::kFloat ? GpuOf(flat) : nullptr;
  std::vector<Segment> segments;
  int64_t filled = 0;
  const auto fill_up_to = [&](int64_t end) {
    if (filled < end && gpu != nullptr) segments.push_back({nullptr, end - filled, filled});
    if (filled < end && gpu == nullptr) flat.slice(0, filled, end).zero_();
  };
  for (const Portion& portion : portions) {
    const at::Tensor& values = portion.values;
    fill_up_to(portion.first);
    filled = portion.first + values.numel();
    if (gpu != nullptr && values.is_contiguous() &&
        (values.scalar_type() == at::kFloat || values.scalar_type() == at::kBFloat16)) {
      segments.push_back(SegmentOf(portion));
    } else {
      flat.slice(0, portion.first, filled).copy_(values);
    }
  }
  fill_up_to(flat.numel());
  if (gpu != nullptr) gpu->Pack(segments, flat.data_ptr<float>());
}

}  // namespace lockstep
