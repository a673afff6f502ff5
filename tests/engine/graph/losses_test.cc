#include "worker/engine/models/losses/losses.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <google/protobuf/text_format.h>

#include "tests/engine/graph/graphs.h"
#include "worker/engine/models/language/gpt2.h"
#include "worker/engine/models/language/llama.h"
#include "worker/engine/models/vision/layers.h"
#include "worker/engine/models/vision/vision.h"
#include "worker/engine/passes/passes.h"

namespace lockstep {
namespace {

v1::JobSpec SpecOf(const std::string& text) {
  v1::JobSpec spec;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &spec));
  return spec;
}

Model TinyLanguageModel(const std::string& family) {
  Settings settings(Json{{"vocab_size", 11},
                         {"hidden_size", 8},
                         {"intermediate_size", 8},
                         {"num_hidden_layers", 2},
                         {"num_attention_heads", 2}});
  return (family == "gpt2" ? BuildGpt2(settings, at::kDouble)
                           : BuildLlama(family, settings, at::kDouble))
      .value();
}

constexpr char kTwoLayers[] = R"(
  model {
    layers { linear { in_features: 3 out_features: 4 } }
    layers { linear { in_features: 4 out_features: 5 } }
  }
)";

TEST(LossesTest, TheNextTokenLossIsPyTorchsCrossEntropyOfTheNamedLogits) {
  const Model bare = TinyLanguageModel("llama");
  EXPECT_EQ(bare.graph.loss, -1);
  const Graph graph = AddLoss(bare, {}, at::kDouble).graph;
  Sketch data;
  data.FeedClasses({2, 5}, 7);
  const at::Tensor labels = data.inputs[0].clone();
  labels[1][2].fill_(kIgnoredLabel);
  const Evaluation result = Evaluate(graph, {data.inputs[0], labels});
  const at::Tensor logits = result[{graph.FindOutput(kLogitsOutput)->value}].view({2, 5, 11});
  ExpectClose(result.loss, at::cross_entropy_loss(logits.slice(1, 0, -1).flatten(0, 1),
                                                  labels.slice(1, 1).flatten()));
  EXPECT_EQ(graph.units.size(), bare.graph.units.size());
  EXPECT_EQ(graph.nodes.back().module, "lm_head");
}

TEST(LossesTest, OneModelTakesEitherSupervisedLoss) {
  const Model bare = BuildLayers(SpecOf(kTwoLayers).model(), false, at::kDouble).value();
  const Term prediction = {bare.graph.FindOutput(kPredictionOutput)->value};
  const at::Tensor input = Normal({2, 3}, 0);

  const at::Tensor target = Normal({2, 5}, 1);
  const Evaluation squared =
      Evaluate(AddLoss(bare, SpecOf("loss { mse {} }"), at::kDouble).graph, {input, target});
  ExpectClose(squared.loss, squared[prediction].sub(target).square().mean());

  const at::Tensor classes = target.argmax(1);
  const Graph graph = AddLoss(bare, SpecOf("loss { cross_entropy {} }"), at::kDouble).graph;
  const Evaluation entropy = Evaluate(graph, {input, classes});
  ExpectClose(entropy.loss, at::cross_entropy_loss(entropy[prediction], classes));
  EXPECT_EQ(graph.inputs[1].elements, (Bounds{0, 4}));
}

TEST(LossesTest, ALossNamesTheOutputThatTheModelLacks) {
  Sketch b;
  EXPECT_THAT([&] { b.OutputNamed(kLogitsOutput); },
              testing::ThrowsMessage<c10::Error>(testing::HasSubstr("has no output logits")));
}

TEST(PassesTest, TheyLeaveEveryBuiltInModelAsItIs) {
  std::vector<Model> models;
  for (const char* family : {"gpt2", "llama"})
    models.push_back(AddLoss(TinyLanguageModel(family), {}, at::kDouble));
  const v1::JobSpec penalised =
      SpecOf(absl::StrCat(kTwoLayers, "loss { cross_entropy {} gradient_penalty: 1 }"));
  models.push_back(
      AddLoss(BuildLayers(penalised.model(), true, at::kDouble).value(), penalised, at::kDouble));
  const std::string crops = "batch_size: 4 cut { data: 1 } data { crops { size: 8 count: 2 } } ";
  const std::string trunk =
      "model { regnet { depth: 2 w_0: 8 w_a: 8 w_m: 2 group_width: 8 } head { ";
  for (const std::string& text :
       {std::string("model { regnet { preset: TINY } }"),
        trunk + "classifier { classes: 3 } } } loss { cross_entropy {} }",
        crops + trunk + "mlp { widths: [4, 4] dropout: 0.5 } } } loss { simclr {} }",
        crops + trunk + "mlp { widths: 4 } } } loss { barlow_twins {} }",
        crops + trunk + "swav { widths: 4 prototypes: 3 } } } " +
            "loss { swav { iterations: 2 assignment_crops: 0 queue_length: 8 } }"}) {
    const v1::JobSpec spec = SpecOf(text);
    models.push_back(AddLoss(BuildVisionModel(spec, at::kDouble), spec, at::kDouble));
  }
  for (const Model& before : models) {
    Model after = before;
    ASSERT_TRUE(RunPasses(after).ok());
    EXPECT_EQ(OperatorsOf(after.graph), OperatorsOf(before.graph));
    EXPECT_EQ(UnitsOf(after.graph), UnitsOf(before.graph));
    EXPECT_TRUE(
        std::ranges::equal(after.graph.state, before.graph.state, {}, &State::role, &State::role));
    EXPECT_TRUE(std::ranges::equal(after.graph.inputs, before.graph.inputs, {}, &Input::elements,
                                   &Input::elements));
    EXPECT_EQ(after.cut_dependence, "");
    for (int index = 0; index < std::ssize(after.graph.nodes); ++index)
      EXPECT_EQ(RandomSiteOf(after.graph, index), index);
  }
}

}  // namespace
}  // namespace lockstep
