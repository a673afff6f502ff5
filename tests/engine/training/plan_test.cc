// The estimates of `lockstep plan`, against the textbook formulas of ZeRO, Megatron and 1F1B.
#include "common/spec/job_plan.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "worker/engine/plan/estimate.h"

namespace lockstep {
namespace {

// Each layer is a unit with 256 × 256 weights, whose bucket needs no padding. There are enough
// layers that the two in flight are a small part of the model.
constexpr int64_t kLayers = 16;
constexpr int64_t kLayerBytes = int64_t{256} * 256 * sizeof(float);
constexpr int64_t kModelBytes = kLayers * kLayerBytes;

absl::StatusOr<v1::RunPlan> PlanOf(const std::string& settings, const std::string& of_model = "") {
  std::string layers;
  for (int layer = 0; layer < kLayers; ++layer)
    layers += "layers { linear { in_features: 256 out_features: 256 bias: false } }";
  v1::JobSpec job;
  EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString("model {" + layers + of_model + R"(}
        data { synthetic { samples: 64 shape: 256 } }
        loss { mse {} }
        optimizer { adamw { lr: 0.1 } }
        device: CPU seed: 1 steps: 1 batch_size: 8 )" + settings,
                                                            &job));
  const absl::StatusOr<JobPlan> runs = PlanJob(job);
  if (!runs.ok()) return runs.status();
  const absl::StatusOr<Task> task = PrepareTask(runs->runs[0], {}, {});
  if (!task.ok()) return task.status();
  return Estimate(*task);
}

TEST(PlanTest, CountsAllParametersAndThoseThatTrain) {
  const v1::RunPlan plan =
      PlanOf("optimizer { groups { match: '1.weight' frozen: true } }").value();
  EXPECT_EQ(plan.parameters(), kLayers * 256 * 256);
  EXPECT_EQ(plan.trainable_parameters(), (kLayers - 1) * 256 * 256);
  ASSERT_EQ(plan.ranks_size(), 1);
  EXPECT_EQ(plan.ranks(0).optimizer_bytes(), 2 * (kModelBytes - kLayerBytes));
  EXPECT_EQ(plan.ranks(0).sent_bytes(), 0);
}

TEST(PlanTest, ReplicasSendWhatARingAllReduceSends) {
  const v1::RunPlan plan = PlanOf("mesh { replicate: 4 }").value();
  ASSERT_EQ(plan.ranks_size(), 4);
  for (const v1::RankPlan& rank : plan.ranks()) {
    EXPECT_EQ(rank.parameter_bytes(), kModelBytes);
    EXPECT_EQ(rank.optimizer_bytes(), 2 * kModelBytes);
    EXPECT_EQ(rank.sent_bytes_by_axis().at("replicate"), 2 * kModelBytes * 3 / 4);
  }
}

TEST(PlanTest, EachStageOfZeroHoldsLessAndOnlyTheThirdSendsMore) {
  const auto rank_of = [](const std::string& settings) {
    return PlanOf("mesh { shard: 4 } prefetch: false " + settings).value().ranks(0);
  };
  const v1::RankPlan first = rank_of("sharding: OPTIMIZER");
  const v1::RankPlan second = rank_of("sharding: GRADIENTS");
  const v1::RankPlan third = rank_of("sharding: PARAMETERS");
  constexpr int64_t kOneCollective = kModelBytes * 3 / 4;
  for (const v1::RankPlan& rank : {first, second}) {
    EXPECT_EQ(rank.parameter_bytes(), kModelBytes);
    EXPECT_EQ(rank.optimizer_bytes(), 2 * kModelBytes / 4);
    EXPECT_EQ(rank.sent_bytes(), 2 * kOneCollective);
  }
  // With one micro-batch, even ZeRO 1 reduces each gradient at once. It keeps them all only while
  // it accumulates.
  EXPECT_GE(rank_of("sharding: OPTIMIZER cut { data: 8 }").gradient_bytes(), kModelBytes);
  EXPECT_LT(rank_of("sharding: GRADIENTS cut { data: 8 }").gradient_bytes(), kModelBytes * 3 / 4);
  EXPECT_LT(third.peak_tensor_bytes(), second.peak_tensor_bytes());
  EXPECT_LE(third.parameter_bytes(), kModelBytes / 4 + kLayerBytes);
  // Backward all-gathers the parameters a second time.
  EXPECT_EQ(third.sent_bytes(), 3 * kOneCollective);
}

TEST(PlanTest, APipelineHasTheBubbleOfOneFOneBAndSendsItsActivations) {
  for (const int micro_batches : {1, 4, 8}) {
    const v1::RunPlan plan =
        PlanOf("mesh { pipeline: 2 } cut { data: " + std::to_string(micro_batches) + " }").value();
    EXPECT_THAT(plan.stages(), testing::ElementsAre(0, kLayers / 2));
    EXPECT_NEAR(plan.idle_share(), 1.0 / (micro_batches + 1), 0.01);
    for (const v1::RankPlan& rank : plan.ranks()) {
      EXPECT_EQ(rank.parameter_bytes(), kModelBytes / 2);
      EXPECT_EQ(rank.sent_bytes_by_axis().at("pipeline"), 8 * 256 * sizeof(float));
    }
  }
}

TEST(PlanTest, AColumnAndRowPairAllReducesOnceInEachDirection) {
  const v1::RunPlan plan =
      PlanOf("mesh { tensor: 2 } cut { tensor: 2 }", "tensor_plan { column: '1' row: '2' }")
          .value();
  EXPECT_THAT(plan.fallbacks(), testing::IsEmpty());
  EXPECT_EQ(plan.ranks(1).parameter_bytes(), kModelBytes - kLayerBytes);
  EXPECT_EQ(plan.ranks(1).tensor_all_reduce_bytes(), 2 * 8 * 256 * sizeof(float));
}

TEST(PlanTest, ACutThatCannotWorkNamesTheFix) {
  EXPECT_THAT(PlanOf("cut { tensor: 2 }").status().message(),
              testing::HasSubstr("model.tensor_plan"));
  EXPECT_THAT(PlanOf("mesh { pipeline: 17 }").status().message(),
              testing::HasSubstr("mesh.pipeline"));
}

}  // namespace
}  // namespace lockstep
