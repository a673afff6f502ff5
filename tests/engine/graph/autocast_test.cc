#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include "absl/cleanup/cleanup.h"
#include "tests/engine/graph/graphs.h"

namespace lockstep {
namespace {

// Stock LibTorch throws in fp16, and in bf16 too on a processor with only AVX2.
TEST(AutocastTest, AnLstmFollowsItsFp32ResultInBothNarrowDtypes) {
  at::manual_seed(0);
  // The input, and then the two weights and the two biases of a layer with 5 hidden units.
  std::vector<at::Tensor> leaves = {at::randn({3, 4, 6}), at::randn({20, 6}) / 4,
                                    at::randn({20, 5}) / 4, at::randn({20}), at::randn({20})};
  for (at::Tensor& leaf : leaves) leaf.requires_grad_();
  const auto forward = [&] {
    const at::Tensor zeros = at::zeros({1, 3, 5});
    return std::get<0>(at::lstm(leaves[0], {zeros, zeros}, at::TensorList(leaves).slice(1),
                                /*has_biases=*/true, /*num_layers=*/1, /*dropout=*/0,
                                /*train=*/true, /*bidirectional=*/false, /*batch_first=*/true));
  };
  const auto forward_in = [&](at::ScalarType dtype) {
    at::autocast::set_autocast_cache_enabled(false);
    at::autocast::set_autocast_dtype(at::kCPU, dtype);
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const absl::Cleanup off = [] { at::autocast::set_autocast_enabled(at::kCPU, false); };
    return forward();
  };
  const auto with_gradients = [&](const at::Tensor& output) {
    std::vector<at::Tensor> all = torch::autograd::grad({output.sum()}, leaves);
    all.push_back(output.to(at::kFloat));
    return all;
  };

  const std::vector<at::Tensor> wide = with_gradients(forward());
  for (const auto& [dtype, limit] : {std::pair{at::kBFloat16, 3e-2}, {at::kHalf, 4e-3}}) {
    const std::vector<at::Tensor> narrow = with_gradients(forward_in(dtype));
    for (size_t i = 0; i < wide.size(); ++i) {
      const double distance = ((narrow[i] - wide[i]).norm() / wide[i].norm()).item<double>();
      EXPECT_LT(distance, limit) << dtype << ", tensor " << i;
      EXPECT_GT(distance, 1e-5) << dtype << ", tensor " << i;
    }
  }
}

}  // namespace
}  // namespace lockstep
