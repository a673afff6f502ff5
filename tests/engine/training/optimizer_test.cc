#include "worker/engine/optim/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include "gtest/gtest.h"
#include "tests/engine/training/tied_model.h"

namespace lockstep {
namespace {

// Mixes every row and column of its momentum, as Muon does, so that no shard could do it alone.
class MixingRule final : public UpdateRule {
 public:
  static at::Tensor Direction(const at::Tensor& momentum) {
    const at::Tensor unit = momentum / momentum.norm();
    return 1.5 * unit - 0.5 * unit.mm(unit.t()).mm(unit);
  }

  std::vector<std::string> StateNames() const override { return {"momentum"}; }
  bool NeedsWholeTensor() const override { return true; }
  void Apply(const UpdateBatch& batch) const override {
    const at::Tensor momentum = batch.state[0][0].mul_(0.9).add_(batch.gradients[0]);
    batch.weights[0].sub_(batch.learning_rate * Direction(momentum));
  }
};

// The reference for the test below: two mixing steps beside AdamW, written out on whole tensors.
std::vector<at::Tensor> MixedAndAdamWByHand(int steps, double rate) {
  std::vector<at::Tensor> weights = tied::InitialWeights();
  std::vector<at::Tensor> first;
  for (at::Tensor& weight : weights) first.push_back(at::zeros_like(weight.requires_grad_()));
  at::Tensor second = at::zeros_like(weights[1]);
  for (int step = 1; step <= steps; ++step) {
    const auto gradients =
        torch::autograd::grad({tied::StockLoss(weights, tied::BatchOf(step))}, weights);
    const c10::NoGradGuard no_history;
    for (const int index : {0, 2}) {
      first[index] = 0.9 * first[index] + gradients[index];
      weights[index].sub_(rate * MixingRule::Direction(first[index]));
    }
    first[1] = 0.8 * first[1] + 0.2 * gradients[1];
    second = 0.95 * second + 0.05 * gradients[1].square();
    const at::Tensor root = (second / (1 - std::pow(0.95, step))).sqrt() + 1e-4;
    weights[1].mul_(1 - rate * 0.1).sub_(rate * first[1] / (1 - std::pow(0.8, step)) / root);
  }
  return weights;
}

TEST(UpdateRuleTest, ARuleThatNeedsItsWholeTensorHasTheSameBitsOnEveryMesh) {
  constexpr int kSteps = 3;
  constexpr double kRate = 0.05;
  const Model model = tied::MakeModel();
  Session::Options options;
  v1::Optimizer::AdamW& adamw = *options.optimizer.mutable_adamw();
  adamw.add_betas(0.8);
  adamw.add_betas(0.95);
  adamw.set_eps(1e-4);
  const auto mixing = std::make_shared<MixingRule>();
  options.rules = {{.update = mixing}, {.weight_decay = 0.1}, {.update = mixing}};
  std::vector<at::Tensor> on_one_rank;
  for (const MeshSizes sizes : {MeshSizes{},
                                {.shard = 3, .tensor = 2},
                                {.pipeline = 2, .shard = 2},
                                {.replicate = 2, .tensor = 3}}) {
    tied::OnSessions(model, sizes, options, [&](Session& session, const Mesh& mesh) {
      ASSERT_TRUE(session.Initialise().ok());
      for (int step = 1; step <= kSteps; ++step) tied::TrainStep(session, step, kRate);
      const std::vector<at::Tensor> weights = tied::WeightsOf(session, mesh);
      if (mesh.world().size() == 1) on_one_rank = weights;
      for (size_t i = 0; i < weights.size(); ++i)
        EXPECT_TRUE(weights[i].equal(on_one_rank[i])) << i;
      EXPECT_EQ(session.optimizer().StateNames(0), std::vector<std::string>{"momentum"});
      EXPECT_EQ(session.optimizer().StateNames(1).size(), 2);
    });
  }
  const std::vector<at::Tensor> wanted = MixedAndAdamWByHand(kSteps, kRate);
  for (size_t i = 0; i < wanted.size(); ++i)
    EXPECT_TRUE(on_one_rank[i].allclose(wanted[i], 1e-4, 1e-5)) << i;
}

TEST(UpdateRuleTest, SgdTakesTheJobsWeightDecayAndSkipsAFrozenParameter) {
  const Model model = tied::MakeModel();
  Session::Options options;
  options.optimizer.mutable_sgd()->set_weight_decay(0.5);
  std::vector<at::Tensor> before = tied::InitialWeights();
  for (at::Tensor& weight : before) weight.requires_grad_();
  const auto gradients = torch::autograd::grad({tied::StockLoss(before, tied::BatchOf(1))}, before);
  for (const bool freezes : {false, true}) {
    if (freezes) options.rules = {{0.5, 1, 0}, {0.5, 1, /*frozen_steps=*/1}, {0.5, 1, 0}};
    tied::OnSessions(model, {.shard = 2}, options, [&](Session& session, const Mesh& mesh) {
      ASSERT_TRUE(session.Initialise().ok());
      tied::TrainStep(session, 1, 0.1);
      const std::vector<at::Tensor> after = tied::WeightsOf(session, mesh);
      for (int i = 0; i < 3; ++i) {
        const bool moves = !freezes || i != 1;
        const at::Tensor change = (moves ? 0.1 : 0) * (gradients[i] + 0.5 * before[i]);
        EXPECT_TRUE(after[i].allclose(before[i] - change, 1e-5, 1e-6)) << i;
        EXPECT_EQ(session.updates(i), moves ? 1 : 0);
      }
    });
  }
}

TEST(LearningRateTest, WarmsUpFromZeroAndDecaysToItsFloor) {
  v1::Optimizer optimizer;
  optimizer.mutable_sgd()->set_lr(2);
  v1::Optimizer::Schedule& schedule = *optimizer.mutable_schedule();
  schedule.set_warmup_steps(2);
  schedule.set_total_steps(8);
  schedule.set_min_lr_ratio(0.25);
  schedule.set_decay(v1::Optimizer::Schedule::LINEAR);
  for (const auto& [step, rate] :
       {std::pair{1, 0.0}, {2, 1}, {3, 2}, {5, 1.5}, {9, 0.5}, {50, 0.5}})
    EXPECT_DOUBLE_EQ(LearningRate(optimizer, step, 100), rate) << step;
  // A third of the way, the cosine has fallen by a quarter.
  schedule.set_decay(v1::Optimizer::Schedule::COSINE);
  EXPECT_DOUBLE_EQ(LearningRate(optimizer, 5, 100), 1.625);
}

TEST(LearningRateTest, StaysExactlyAtItsPeakUntilTheLastSteps) {
  v1::Optimizer optimizer;
  optimizer.mutable_adamw()->set_lr(0.3);
  v1::Optimizer::Schedule& schedule = *optimizer.mutable_schedule();
  schedule.set_warmup_steps(2);
  schedule.set_decay_steps(4);
  schedule.set_min_lr_ratio(0.1);
  schedule.set_decay(v1::Optimizer::Schedule::LINEAR);
  for (int step = 3; step <= 7; ++step) EXPECT_EQ(LearningRate(optimizer, step, 10), 0.3);
  EXPECT_DOUBLE_EQ(LearningRate(optimizer, 9, 10), 0.165);
  EXPECT_DOUBLE_EQ(LearningRate(optimizer, 11, 10), 0.03);
}

TEST(ScalerTest, HalvesAtOnceAndDoublesAfterTwoThousandCleanSteps) {
  Scaler scaler;
  for (int step = 0; step < 3500; ++step) scaler.Update(step != 1500);
  EXPECT_EQ(scaler.scale(), 32768);
  scaler.Update(true);
  EXPECT_EQ(scaler.scale(), 65536);
}

}  // namespace
}  // namespace lockstep
