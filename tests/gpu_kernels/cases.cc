// Compares each GPU kernel with the CPU's.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <array>

#include "gtest/gtest.h"
#include "tests/engine/basics/fused_cases.h"
#include "tests/gpu_kernels/gpu.h"
#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/gpu_kernels.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

using Work = std::function<Tensors(at::Device)>;

Tensors OnGpu(const Work& work) {
  Tensors results;
  WithGpuKernels([&](at::Device device) { results = work(device); });
  return results;
}

void ExpectBitsOfCpu(const Work& work) {
  const Tensors wanted = work(at::kCPU);
  const Tensors found = OnGpu(work);
  for (size_t i = 0; i < wanted.size(); ++i)
    EXPECT_TRUE(found[i].cpu().equal(wanted[i])) << "result " << i;
}

// Returns more portions than one launch takes, with the dtypes in turn and a stripe on every other.
// Each has one extra element at its start, which On drops.
std::vector<Portion> ManyPortions(const std::vector<at::ScalarType>& dtypes) {
  std::vector<Portion> portions;
  for (int i = 0; i < kSegmentsPerLaunch + 5; ++i) {
    const int64_t size = i == kSegmentsPerLaunch + 1 ? ManyElements() : i * i % 1031;
    portions.push_back({Normal({size + 1}, 30).to(dtypes[i % dtypes.size()]), 7L * i,
                        i % 2 == 0 ? std::optional(Stripe{40, 9, 13}) : std::nullopt, i % 5});
  }
  return portions;
}

// Copies the portions to `device` without their first element, so that their addresses are not
// aligned for vectors and one of them is empty.
std::vector<Portion> On(at::Device device, std::vector<Portion> portions) {
  for (Portion& portion : portions)
    portion.values =
        portion.values
            .to(device, portion.values.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
            .slice(0, 1);
  return portions;
}

TEST(GpuKernelsTest, RandomNumbers) {
  const std::array stripes = {Stripe{14, 3, 5}, Stripe{700, 140, 70}};
  for (const Distribution of : {Distribution{Distribution::kNormal, 1.5, 0.8},
                                {Distribution::kUniform, -1, 3},
                                {Distribution::kBernoulli, 0.9, 2},
                                {Distribution::kIntegers, 5, 100}}) {
    ExpectBitsOfCpu([&](at::Device device) {
      Tensors results;
      for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16}) {
        const size_t stripe_count = results.size();
        FillRandom(
            results.emplace_back(at::empty({ManyElements()}, at::device(device).dtype(dtype))),
            (1L << 33) + 3, {9, 4}, of, std::span(stripes).first(stripe_count));
      }
      return results;
    });
  }
}

TEST(GpuKernelsTest, FingerprintsAndNorms) {
  const std::vector<Portion> portions = ManyPortions(
      {at::kFloat, at::kDouble, at::kBFloat16, at::kLong, at::kBool, at::kHalf, at::kInt});
  ExpectBitsOfCpu([&](at::Device device) {
    const auto zeros = [&](at::IntArrayRef shape) {
      return at::zeros(shape, at::device(device).dtype(at::kLong));
    };
    const Tensors sums = {zeros({5}), zeros({5, kSumWords}), zeros({5}), zeros({5, kSumWords})};
    AddMeasures(On(device, portions), sums[0], sums[1]);
    AddMeasures(On(device, portions), sums[2], {});
    AddMeasures(On(device, portions), {}, sums[3]);
    return Tensors{sums[0], Roots(sums[1]), sums[2], Roots(sums[3])};
  });
}

TEST(GpuKernelsTest, Sketches) {
  const std::vector<Portion> portions = ManyPortions({at::kFloat, at::kDouble, at::kBFloat16});
  const Work work = [&](at::Device device) {
    const at::Tensor sums = at::zeros({5, kSketchSize}, at::kDouble);
    AddSketches(On(device, portions), sums);
    return Tensors{sums};
  };
  EXPECT_TRUE(OnGpu(work)[0].allclose(work(at::kCPU)[0], 1e-10, 1e-8));
}

TEST(GpuKernelsTest, Scaling) {
  const std::vector<Portion> portions = ManyPortions({at::kFloat, at::kDouble});
  for (const double factor : {1.0, 0.1}) {
    ExpectBitsOfCpu([&](at::Device device) {
      Tensors tensors;
      for (const Portion& portion : On(device, portions)) tensors.push_back(portion.values);
      Scale(tensors, at::full({}, factor, at::device(device).dtype(at::kDouble)));
      return tensors;
    });
  }
}

TEST(GpuKernelsTest, Packing) {
  std::vector<Portion> portions = ManyPortions({at::kFloat, at::kBFloat16, at::kHalf});
  int64_t end = 3;
  for (Portion& portion : portions)
    end = (portion.first = end) + portion.values.numel() - 1 + portion.row;
  ExpectBitsOfCpu([&](at::Device device) {
    const at::Tensor flat = at::full({end + 9}, 7.0F, device);
    Pack(On(device, portions), flat);
    return Tensors{flat};
  });
}

TEST(GpuKernelsTest, FusedOperators) {
  // Some widths allow vector loads and some do not. The last exceeds what shared memory holds.
  for (const int64_t width : {1, 7, 64, 1001, 4100}) {
    for (const OperatorCase& of : FusedCases(width)) {
      for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
        if (dtype == at::kBFloat16 && !of.takes_bf16) continue;
        const Work work = [&](at::Device device) {
          return Outcome(of, dtype, at::device(device).dtype(dtype));
        };
        const Tensors wanted = work(at::kCPU);
        const Tensors found = OnGpu(work);
        for (size_t i = 0; i < wanted.size(); ++i) {
          // The gradient of the norm's weight ends in a stock sum, whose order depends on the
          // device.
          EXPECT_TRUE(of.name == "norm" && i == 1 ? found[i].cpu().allclose(wanted[i], 0, 1e-5)
                                                  : found[i].cpu().equal(wanted[i]))
              << of.name << " " << width << " " << dtype << " " << i;
        }
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
