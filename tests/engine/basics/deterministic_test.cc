// Installs our deterministic kernels for the CPU, and compares them with LibTorch's own.
#include "worker/engine/kernels/deterministic.h"

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/adaptive_avg_pool2d.h>
#include <ATen/ops/adaptive_avg_pool3d.h>
#include <ATen/ops/adaptive_max_pool2d.h>
#include <ATen/ops/adaptive_max_pool3d.h>
#include <ATen/ops/avg_pool3d.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/fractional_max_pool2d.h>
#include <ATen/ops/max_pool3d.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/tensordot.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/upsample_linear1d.h>
#include <ATen/ops/upsample_trilinear3d.h>

#include <cstdlib>
#include <iostream>
#include <random>

#include "gtest/gtest.h"
#include "tests/engine/basics/fused_cases.h"

namespace lockstep {
namespace {

using Ints = std::vector<int64_t>;

// Random shapes and arguments for each operator that we replace.
class ReplacedOperatorCases {
 public:
  ReplacedOperatorCases() {
    for (int trial = 0; trial < 25; ++trial) {
      AddInterpolations(/*keeps_size=*/trial < 5);
      AddPools();
      AddPadding();
      AddLoss();
    }
  }

  const std::vector<OperatorCase>& cases() const { return cases_; }
  // For each case, the reference to run while the stock kernels are still in place.
  const std::vector<OperatorCase>& stock() const { return stock_; }

 private:
  int64_t Draw(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }
  Ints Draws(int64_t count, int least, int most) {
    Ints numbers(count);
    for (int64_t& number : numbers) number = Draw(least, most);
    return numbers;
  }

  void Add(const std::string& name, Ints sizes,
           const std::function<at::Tensor(const at::Tensor&)>& run) {
    sizes.insert(sizes.begin(), {2, 3});
    const at::Tensor input = Normal(sizes);
    cases_.push_back({name + c10::str(input.sizes()), false, {input}, [run](const Tensors& x) {
                        return run(x[0]);
                      }});
    stock_.push_back(cases_.back());
  }

  // Where a scale leaves a size as it is, some stock gradients are not those of their forward. So
  // the stock side multiplies by the forward's matrix, which it takes from each unit image.
  void UseMatrixOfLast() {
    const at::IntArrayRef shape = cases_.back().inputs[0].sizes();
    const at::Tensor units =
        at::eye(shape[2] * shape[3], at::kDouble).view({-1, 1, shape[2], shape[3]});
    stock_.back().run = [matrix = cases_.back().run({units}).squeeze(1)](const Tensors& x) {
      return at::tensordot(x[0].flatten(2), matrix, {2}, {0});
    };
  }

  void AddInterpolations(bool keeps_size) {
    const bool aligns = Draw(0, 1) == 1;
    const bool by_scale = keeps_size || Draw(0, 1) == 1;
    const auto add = [&](const char* name, int64_t dims, auto* interpolate) {
      const std::vector<double> scales(
          dims, keeps_size && dims == 2 ? 1.1 : static_cast<double>(Draw(4, 33)) / 10);
      Ints size = Draws(dims, 1, 17);
      // The CPU's antialiased forward gives wrong rows for an output of one column.
      if (std::string_view(name).ends_with("antialias")) size[1] = std::max<int64_t>(size[1], 2);
      Add(name, Draws(dims, 3, 13), [=](const at::Tensor& x) {
        return by_scale ? interpolate(x, std::nullopt, aligns, scales)
                        : interpolate(x, c10::fromIntArrayRefSlow(size), aligns, std::nullopt);
      });
      if (dims == 2) UseMatrixOfLast();
    };
    add("linear", 1, at::_ops::upsample_linear1d_vec::call);
    add("bilinear", 2, at::_ops::upsample_bilinear2d_vec::call);
    add("trilinear", 3, at::_ops::upsample_trilinear3d_vec::call);
    add("bicubic", 2, at::_ops::upsample_bicubic2d_vec::call);
    add("bilinear antialias", 2, at::_ops::_upsample_bilinear2d_aa_vec::call);
    add("bicubic antialias", 2, at::_ops::_upsample_bicubic2d_aa_vec::call);
  }

  void AddPools() {
    const Ints two = Draws(2, 2, 9);
    const Ints three = Draws(3, 2, 5);
    Add("adaptive average", Draws(2, 1, 13),
        [=](const at::Tensor& x) { return at::adaptive_avg_pool2d(x, two); });
    Add("adaptive average", Draws(3, 1, 7),
        [=](const at::Tensor& x) { return at::adaptive_avg_pool3d(x, three); });
    Add("adaptive max", Draws(2, 1, 13),
        [=](const at::Tensor& x) { return std::get<0>(at::adaptive_max_pool2d(x, two)); });
    Add("adaptive max", Draws(3, 1, 7),
        [=](const at::Tensor& x) { return std::get<0>(at::adaptive_max_pool3d(x, three)); });
    const Ints kernel = Draws(3, 2, 3);
    const Ints stride = Draws(Draw(0, 1) * 3, 1, 3);
    const Ints padding = Draws(3, 0, 1);
    const Ints flags = Draws(3, 0, 1);
    Add("average", Draws(3, 3, 8), [=](const at::Tensor& x) {
      return at::avg_pool3d(x, kernel, stride, padding, flags[0] == 1, flags[1] == 1,
                            flags[2] == 1 ? std::optional<int64_t>(5) : std::nullopt);
    });
    Add("max", Draws(3, 3, 8), [=](const at::Tensor& x) {
      return at::max_pool3d(x, kernel, stride, padding, 1, flags[0] == 1);
    });
    const at::Tensor samples = Normal({2, 3, 2}).sigmoid().to(at::kDouble);
    Add("fractional max", Draws(2, 6, 9), [=](const at::Tensor& x) {
      return std::get<0>(at::fractional_max_pool2d(x, {3, 2}, {4, 4}, samples));
    });
  }

  void AddPadding() {
    for (const char* mode : {"reflect", "replicate"}) {
      const int64_t dims = Draw(1, 3);
      const Ints sides = Draws(2 * dims, -1, 2);
      Add(mode, Draws(dims, 5, 8), [=](const at::Tensor& x) { return at::pad(x, sides, mode); });
    }
  }

  void AddLoss() {
    const int64_t length = Draw(2, 9);
    const at::Tensor classes = Normal({2, length}, 100).to(at::kLong).remainder(3);
    classes[1][0] = -100;
    const auto weights =
        Draw(0, 1) == 1 ? std::optional(Normal({3}).abs().to(at::kDouble)) : std::nullopt;
    const int64_t reduction = Draw(0, 2);
    Add("cross-entropy", {length}, [=](const at::Tensor& x) {
      return at::cross_entropy_loss(x, classes, weights, reduction);
    });
  }

  std::mt19937 random_{5};
  std::vector<OperatorCase> cases_;
  std::vector<OperatorCase> stock_;
};

// Prints each difference, and returns whether there was none.
bool OurKernelsMatchTheStockOnes() {
  const ReplacedOperatorCases all;
  const std::vector<OperatorCase>& cases = all.cases();
  std::vector<Tensors> stock;
  for (const OperatorCase& of : all.stock()) stock.push_back(Outcome(of, at::kFloat, at::kDouble));
  InstallDeterministicKernels(c10::DispatchKey::CPU);
  int failures = 0;
  int other_bits = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    const Tensors ours = Outcome(cases[i], at::kFloat, at::kDouble);
    for (size_t k = 0; k < ours.size(); ++k) {
      if (ours[k].allclose(stock[i][k], 1e-11, 1e-11)) continue;
      ++failures;
      std::cerr << "case " << i << ", " << cases[i].name << ", differs in tensor " << k << "\n";
    }
    if (cases[i].name.starts_with("adaptive") && !ours[0].equal(stock[i][0])) ++other_bits;
  }
  if (other_bits == 0) std::cerr << "our kernels did not run\n";
  return failures == 0 && other_bits > 0;
}

// The kernels cannot be uninstalled, so this runs in a new process, apart from the other tests.
TEST(DeterministicTest, ResultsAndGradientsAreThoseOfTheStockKernels) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(std::_Exit(OurKernelsMatchTheStockOnes() ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace lockstep
