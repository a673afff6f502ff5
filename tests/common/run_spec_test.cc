#include "common/spec/run_spec.h"

#include "common/errors.h"
#include "common/spec/job_plan.h"
#include "common/spec/names.h"
#include "common/spec/sketched_steps.h"
#include "tests/common/jobs.h"

namespace lockstep {
namespace {

struct WrongJob {
  const char* changes;
  const char* words;
  // A top-level field that is removed before the changes are made.
  const char* without = "";
  // How many errors the job has. One mistake must not be reported as several.
  size_t count = 1;
};

void ExpectRefusals(const char* base, std::initializer_list<WrongJob> cases) {
  ASSERT_EQ(PlanJob(Job(base)).status(), absl::OkStatus());
  for (const auto& [changes, words, without, count] : cases) {
    const absl::Status status = PlanJob(Job(base, changes, without)).status();
    EXPECT_THAT(status, IsRefused(words)) << changes;
    Errors errors;
    errors.Check(status);
    EXPECT_EQ(errors.messages().size(), count) << changes << "\n" << status.message();
  }
}

v1::JobSpec Resolved(const char* base, const std::string& changes = "") {
  return PlanJob(Job(base, changes)).value().runs.at(0);
}

// The optimizers' defaults are those of torch.optim, and the others those of docs/jobs.md.
TEST(RunSpecTest, FillsInTheDocumentedDefaults) {
  EXPECT_EQ(ProtoText(Resolved(kLanguageJob)), ProtoText(Job(kLanguageJob, R"(
    name: "main"
    model { init: RANDOM }
    data { shuffle: true }
    optimizer { adamw { lr: 1e-3 betas: [0.9, 0.999] eps: 1e-8 weight_decay: 1e-2 } }
    cut { data: 1 tensor: 1 spatial: 1 }
    mesh { pipeline: 1 replicate: 1 shard: 1 tensor: 1 spatial: 1 }
    sharding: PARAMETERS precision: FP32 reduction: ORDERED
    broadcast_buffers: false reshard_after_forward: true prefetch: true)")));
  EXPECT_EQ(ProtoText(Resolved(kLayersJob, "optimizer { larc {} }").optimizer()),
            ProtoText(Proto<v1::Optimizer>(
                "sgd { lr: 1e-3 } larc { trust_coefficient: 1e-3 eps: 1e-8 }")));
}

TEST(RunSpecTest, KeepsAStatedZeroOrFalse) {
  const v1::JobSpec run =
      Resolved(kLanguageJob,
               "optimizer { adamw { weight_decay: 0 } } data { shuffle: false } prefetch: false");
  EXPECT_EQ(run.optimizer().adamw().weight_decay(), 0);
  EXPECT_FALSE(run.data().shuffle());
  EXPECT_FALSE(run.prefetch());
}

TEST(RunSpecTest, TheCutFollowsTheMeshUnlessItIsStated) {
  const auto cut = [](const char* changes) {
    return CutText(Resolved(kLanguageJob, changes).cut());
  };
  EXPECT_EQ(cut("mesh { replicate: 2 shard: 3 }"), "cut.data 6");
  EXPECT_EQ(cut("mesh { pipeline: 3 shard: 4 }"), "cut.data 8");
  EXPECT_EQ(cut("mesh { tensor: 2 spatial: 3 }"),
            "cut.data 1, cut.tensor 2, cut.spatial 3 on dim 2");
  EXPECT_EQ(cut("mesh { shard: 2 } cut { data: 5 }"), "cut.data 5");
  EXPECT_EQ(cut("micro_batch_size: 3"), "cut.data 3");
  EXPECT_EQ(cut("micro_batch_size: 4"), "cut.data 2");
}

TEST(RunSpecTest, RecoveryHasDefaults) {
  const v1::JobSpec run = Resolved(kLanguageJob, "mesh { shard: 4 }");
  EXPECT_EQ(CheckpointsToKeep(run), 2);
  EXPECT_EQ(MaxAttempts(run), 5);
  EXPECT_EQ(StepTimeout(run), absl::Minutes(10));
  EXPECT_EQ(MeshText(MinMesh(run)), "1 rank");
  // A native sum would change its bits on a smaller mesh.
  EXPECT_EQ(MeshText(MinMesh(Resolved(kLanguageJob, "mesh { shard: 4 } reduction: NATIVE"))),
            "shard=4");
}

TEST(RunSpecTest, ValidationInheritsFromTheTrainingData) {
  const v1::JobSpec text = Resolved(kLanguageJob, R"(
    data { text: "a.jsonl" tokenizer: BYTES field: "body" }
    validation { data { text: "b.NDJSON" } })");
  EXPECT_EQ(ProtoText(text.validation().data()),
            ProtoText(Proto<v1::Data>(
                R"(text: "b.NDJSON" sequence_length: 9 tokenizer: BYTES field: "body")")));
  const v1::JobSpec images = Resolved(kClassifierJob, R"(
    data { mean: [0.5, 0.5, 0.5] augment { flip: 0.5 } }
    validation { data { images: "val" } })");
  EXPECT_EQ(ProtoText(images.validation().data()), ProtoText(Proto<v1::Data>(R"(
    images: "val" crops { size: 8 count: 1 } mean: [0.5, 0.5, 0.5] std: [0.229, 0.224, 0.225])")));
  const v1::JobSpec synthetic =
      Resolved(kLayersJob, "validation { data { synthetic { samples: 4 } } }");
  EXPECT_NE(synthetic.validation().data().synthetic().seed(), synthetic.data().synthetic().seed());
}

TEST(RunSpecTest, SwavHasThePapersDefaults) {
  const v1::JobSpec run = Resolved(kSwavJob);
  EXPECT_EQ(ProtoText(run.loss()),
            ProtoText(Proto<v1::Loss>(
                "swav { temperature: 0.1 epsilon: 0.05 iterations: 3 assignment_crops: [0, 1] }")));
  EXPECT_TRUE(run.model().head().swav().normalize_prototypes());
}

TEST(RunSpecTest, RefusesAWrongModelOrData) {
  ExpectRefusals(
      kLanguageJob,
      {
          {"", "model needs exactly one of", "model"},
          {"model { layers { relu {} } }", "model needs exactly one of"},
          {R"(model { exported: "m.pt2" init: RANDOM })",
           "model.init does not apply to model.exported"},
          {R"(model { exported: "m.pt2" config {} })",
           "model.config does not apply to model.exported"},
          {"model { weights {} }", "model.weights.from is empty"},
          {"model { head { mlp {} } }", "model.head applies only to model.regnet"},
          {"model { task: CAUSAL_LM }",
           "task, implementation and graph apply only to hugging_face"},
          {R"(data { dataset: "a.csv" })", "data.dataset needs a tokenizer"},
          {R"(model { hugging_face: "m" } data { dataset: "a.csv" columns { key: "body" } })",
           "data.columns has the key body; give one of text, label"},
          {R"(data { columns { key: "text" } })", "data.columns applies only to data.dataset"},
          {"data { truncate: true }", "data.truncate applies only to data.dataset and .prepared"},
          {"loss { mse {} }", "loss does not apply"},
          {"", "data is missing", "data"},
          {R"(data { tokens: "" })", "data.tokens is empty"},
          {R"(data { tokens: "root://a/../b" })", "data.tokens: root://a/../b must stay within"},
          {R"(data { tokens: "t.npy" })", "data.sequence_length is missing", "data"},
          {"data { sequence_length: 1 }", "data.sequence_length is 1; it must be from 2"},
          {"data { tokenizer: BYTES }", "data.tokenizer applies only to data.text"},
          {R"(data { text: "a.txt" })", "data.text needs `tokenizer: bytes`"},
          {R"(data { text: "a.txt" tokenizer: BYTES field: "body" })",
           "data.field applies only to"},
          {R"(data { tensors: "rows" })", "data.sequence_length does not apply"},
          {"data { synthetic { samples: 4 } }", "data.synthetic applies only to model.layers"},
          {"data { workers: 2 }", "apply only to data.images"},
          {"validation {}", "validation.data is missing"},
          {R"(validation { data { tokens: "v" shuffle: true } })",
           "validation.data.shuffle has no effect"},
          {R"(validation { data { tokens: "v" } every: 0 })", "validation.every is 0"},
      });
  ExpectRefusals(
      kLayersJob,
      {
          {"model { config {} }", "model.config does not apply to model.layers"},
          {"", "loss is missing", "loss"},
          {"loss { gradient_penalty: -1 }", "loss.gradient_penalty is -1"},
          {"loss { gradient_penalty: 1 } batch_norm { sync: true }", "without batch_norm.sync"},
          {"data { sequence_length: 4 }", "data.synthetic takes no sequence_length"},
          {"data { synthetic { samples: 0 } }", "data.synthetic.samples is 0"},
          {"data { synthetic { shape: [65536, 65536] } }",
           "a size in data.synthetic.shape is 65536"},
          {"batch_norm { group_size: 2 }", "no effect without `sync: true`"},
          {"batch_norm { sync: true group_size: -1 }", "batch_norm.group_size is -1"},
          {"batch_norm { broadcast_buffers: true } broadcast_buffers: false", "disagree; keep one"},
      });
}

TEST(RunSpecTest, RefusesAWrongFineTune) {
  ExpectRefusals(
      kLanguageJob,
      {
          {"model { lora { rank: 0 } }", "model.lora.rank is 0"},
          {"model { lora { alpha: 0 } }", "model.lora.alpha is 0"},
          {"model { lora { dropout: 1 } }", "model.lora.dropout is 1"},
          {R"(model { lora { from: "a" targets: "q_proj" } })", "targets has no effect"},
          {"loss { dpo {} }", "loss.dpo needs data.dataset or .prepared"},
          {R"(loss { dpo { beta: 0 } } data { prepared: "p" })", "loss.dpo.beta is 0"},
          {R"(loss { dpo {} } data { prepared: "p" packing: true })", "packing does not apply"},
          {"data { packing: true }", "data.packing applies only to"},
          {R"(data { chat_template: "x" })", "data.chat_template applies only to"},
          {R"(data { mix { tokens: "a" weight: 1 } })", "both mix and another source"},
          {R"(data { mix { tokens: "a" } sequence_length: 9 })", "weight is missing", "data"},
          {"data { mix { weight: 1 } sequence_length: 9 }", "mix[0] has no source", "data"},
          {"optimizer { schedule { decay_steps: 1 } }", "no effect without a decay"},
          {"optimizer { schedule { decay: LINEAR warmup_steps: 2 decay_steps: 2 } }",
           "do not fit into 3 steps"},
      });
}

TEST(RunSpecTest, RefusesAWrongRecipe) {
  ExpectRefusals(
      kLanguageJob,
      {
          {"", "steps is missing", "steps"},
          {"steps: 0", "steps is 0"},
          {"steps: 1000000001", "from 1 to 1000000000"},
          {"epochs: 0", "epochs is 0"},
          {"epochs: inf", "epochs is inf"},
          {"", "batch_size is missing", "batch_size"},
          {"batch_size: -4", "batch_size is -4"},
          {"", "optimizer is missing", "optimizer"},
          {"optimizer { adamw { lr: nan } }", "optimizer.adamw.lr is nan"},
          {"optimizer { adamw { eps: -1 } }", "optimizer.adamw.eps is -1"},
          {"optimizer { adamw { betas: [0.9] } }", "betas must be two numbers"},
          {"optimizer { adamw { betas: [0.9, 1] } }", "betas must be two numbers in [0, 1)"},
          {"optimizer { sgd { momentum: -1 } }", "optimizer.sgd.momentum is -1"},
          {"optimizer { sgd { nesterov: true } }", "nesterov needs a momentum"},
          {"optimizer { sgd { dampening: 0.1 } }", "dampening has no effect"},
          {"optimizer { clip_norm: 0 }", "optimizer.clip_norm is 0"},
          {"optimizer { larc {} }", "larc works only with optimizer.sgd"},
          {"optimizer { sgd {} larc { trust_coefficient: 0 } }", "trust_coefficient is 0"},
          {"optimizer { schedule { warmup_steps: -1 } }", "warmup_steps is -1"},
          {"optimizer { schedule { total_steps: 9 } }", "no effect without a decay"},
          {"optimizer { schedule { decay: LINEAR min_lr_ratio: 2 } }", "min_lr_ratio is 2"},
          {"optimizer { schedule { decay: COSINE warmup_steps: 5 total_steps: 5 } }",
           "total_steps is 5; it must be from 6"},
          {"optimizer { groups {} }", "optimizer.groups[0].match is missing"},
          {R"(optimizer { groups { match: "*" frozen: true lr_scale: 2 } })",
           "groups[0] is frozen"},
          {R"(optimizer { groups { match: "a" } groups { match: "b" lr_scale: -1 } })",
           "groups[1].lr_scale is -1"},
      });
}

TEST(RunSpecTest, RefusesAWrongMeshCutOrRecovery) {
  ExpectRefusals(
      kLanguageJob,
      {
          {"mesh { shard: 0 }", "mesh.shard is 0"},
          {"mesh { replicate: 65536 shard: 65536 }", "mesh.shard is 65536; it must be from 1 to 1"},
          {"mesh { replicate: 3 shard: 3 }",
           "use 1 to 8 ranks, or, in a new job or a fork, a larger"},
          {"cut { data: 9 }", "leaves a tile empty"},
          {"cut { data: 2 } mesh { shard: 3 }", "use a cut.data from 3 to 8"},
          {"cut { tensor: 1025 }", "cut.tensor is 1025"},
          {"cut { spatial: 2 } mesh { spatial: 3 }", "mesh.spatial is 3, but cut.spatial 2"},
          {"cut { spatial: 2 spatial_dim: 1 }", "cut.spatial_dim is 1"},
          {"micro_batch_size: 0", "micro_batch_size is 0"},
          {"micro_batch_size: 2 cut { data: 2 }", "the two disagree"},
          {"threads: 0", "threads is 0"},
          {"bucket_size: -1", "bucket_size is -1"},
          {"checkpoint { every: 0 }", "checkpoint.every is 0"},
          {"checkpoint { keep: 0 }", "checkpoint.keep is 0"},
          {"max_attempts: 0", "max_attempts is 0"},
          {"step_timeout { nanos: 5000000 }", "step_timeout is 5ms"},
          {"priority: 1001", "from -1000 to 1000"},
          {"min_mesh { shard: 0 }", "min_mesh.shard is 0"},
          {"min_mesh { shard: 3 } mesh { shard: 2 }", "a mesh only shrinks"},
          {"audit {}", "audit.every is 0"},
          {"profile { steps: [3, 2] }", "must be the first step and the last"},
          {"profile { steps: [4, 5] }", "begins after the job's 3 steps"},
          {"cuda_graphs: true", "cuda_graphs needs `device: cuda`"},
          {"cuda_graphs: true device: CUDA mesh { pipeline: 2 }", "a mesh with no pipeline"},
      });
}

TEST(RunSpecTest, ARefusalListsAllIndependentErrors) {
  const v1::JobSpec job = Job(kClassifierJob, R"(
    data { augment { flip: 2 } }
    optimizer { adamw { lr: -1 betas: [0.9, 1.5] } clip_norm: 0 }
    steps: 0 batch_size: 0 mesh { tensor: 0 } profile { steps: 5 })",
                              "loss");
  EXPECT_EQ(PlanJob(job).status().message(), R"(9 errors:
  loss is missing; give mse, cross_entropy, swav, simclr or barlow_twins
  data.augment.flip is 2; it must be from 0 to 1
  optimizer.adamw.lr is -1; it must be a finite number, at least 0
  optimizer.adamw.betas must be two numbers in [0, 1), such as [0.9, 0.999], but is [0.9, 1.5]
  optimizer.clip_norm is 0; it must be above 0, or left out for no clipping
  steps is 0; it must be from 1 to 1000000000
  batch_size is 0; it must be from 1 to 16777216
  mesh.tensor is 0; it must be from 1 to 65536
  profile.steps must be the first step and the last, as in [3, 5], but is [5])");
}

TEST(RunSpecTest, AnErrorBringsNoneThatFollowFromIt) {
  ExpectRefusals(
      kLanguageJob,
      {
          {R"(data { sequence_length: 1 } validation { data { tokens: "v" } })",
           "data.sequence_length is 1"},
          {R"(data { text: "a.txt" } loss { mse {} })", "but has none", "model"},
          {"micro_batch_size: 2 mesh { shard: 2 }", "batch_size is missing", "batch_size"},
          {"mesh { spatial: 0 } min_mesh { spatial: 2 }", "mesh.spatial is 0"},
          {"mesh { shard: -1 } reduction: NATIVE", "mesh.shard is -1"},
          {"steps: -1 profile { steps: [1, 2] }", "steps is -1"},
          {"loss { simclr {} }", "loss does not apply"},
      });
  ExpectRefusals(kClassifierJob, {{R"(data { std: [1, 0, 1] } validation { data { images: "v" } })",
                                   "data.std is 0"}});
  ExpectRefusals(kSwavJob, {
                               {"", "loss is missing", "loss"},
                               {"", "data is missing", "data"},
                               {"", "but has none", "model"},
                               {"data { crops { size: 8 count: -1 } }", "count is -1"},
                           });
}

TEST(RunSpecTest, RefusesAnEnumValueOfALaterRelease) {
  ExpectRefusals(
      kLayersJob,
      {
          {"precision: 99", "precision has a value that this release does not know"},
          {"optimizer { schedule { decay: 99 } }", "optimizer.schedule.decay has a value"},
          {"model { layers { conv2d { padding_mode: 99 } } }",
           "model.layers[1].conv2d.padding_mode has a value"},
          {"validation { data { tokenizer: 99 } }", "validation.data.tokenizer has a value"},
          {"model { regnet { preset: 99 } }", "model.regnet.preset has a value", "model"},
      });
}

TEST(RunSpecTest, RefusesAWrongVisionJob) {
  ExpectRefusals(
      kClassifierJob,
      {
          {"model { regnet { preset: TINY } }", "not to its tiny preset"},
          {"model { regnet { conv_bias: true } }", "apply only to the tiny preset"},
          {"model { regnet { depth: 4 } }", "both a preset and widths"},
          {"model { regnet { preset: PRESET_UNSPECIFIED depth: 4 } }", "model.regnet.w_0 is 0", "",
           3},
          {"model { regnet { preset: Y_16GF } }", "model.head is missing", "model"},
          {"model { head { classifier { classes: 0 } } }", "classes is 0"},
          {"model { head { mlp {} } }", "the length of model.head.mlp.widths is 0"},
          {"model { head { mlp { widths: [4, 0] } } }", "a size in model.head.mlp.widths is 0"},
          {"model { head { mlp { widths: 4 batch_norm: true } } }", "one width gives one layer"},
          {"model { head { mlp { widths: [4, 4] dropout: 2 } } }", "model.head.mlp.dropout is 2"},
          {"loss { swav {} }", "loss.swav and model.head.swav need each other"},
          {"loss { simclr {} }", "need model.regnet with model.head.mlp"},
          {"model { head { mlp { widths: 4 } } } loss { simclr {} }", "this loss needs exactly 2"},
          {"model { head { mlp { widths: 4 } } } data { crops { size: 8 } } loss { simclr { "
           "temperature: 0 } }",
           "loss.simclr.temperature is 0"},
          {"model { head { mlp { widths: 4 } } } data { crops { size: 8 } } loss { barlow_twins { "
           "lambda: -1 } }",
           "loss.barlow_twins.lambda is -1"},
          {R"(data { images: "photos" })", "data.crops is missing", "data"},
          {"data { crops { size: 0 } }", "data.crops[1].size is 0"},
          {"data { crops { size: 8 scale: [0.9, 0.1] } }",
           "data.crops[1].scale must be two numbers"},
          {"data { mean: 0.5 }", "must have three numbers each"},
          {"data { std: [1, 0, 1] }", "data.std is 0"},
          {"data { workers: 0 }", "data.workers is 0"},
          {"data { augment { color_jitter { hue: 0.6 } } }",
           "data.augment.color_jitter.hue is 0.6"},
          {"data { augment { blur { sigma: 1 } } }", "data.augment.blur.sigma must be two numbers"},
          {R"(validation { data { images: "val" augment {} } })",
           "validation.data takes no augment"},
      });
  ExpectRefusals(
      kSwavJob,
      {
          {R"(data { images: "photos" crops { size: 8 } })", "loss.swav needs at least 2", "data"},
          {"loss { swav { epsilon: 0 } }", "loss.swav.epsilon is 0"},
          {"loss { swav { assignment_crops: 2 } }",
           "assignment_crops is 2; it must be from 0 to 1"},
          {"loss { swav { assignment_crops: [1, 1] } }", "has 1 twice"},
          {"loss { swav { queue_length: 7 } }", "queue_length is 7; it must be from 8"},
          {"loss { swav { queue_start: 1 } }", "no effect without a queue_length"},
          {R"(validation { data { images: "val" } })", "has no value for one sample"},
      });
}

TEST(NamesTest, APlainNameIsShortAscii) {
  for (const std::string& name :
       {std::string("a"), std::string("Ann.Lee@x-1_"), std::string(63, 'a')})
    EXPECT_EQ(CheckPlainName("the team", name), absl::OkStatus());
  for (const std::string& name : {std::string(), std::string("a b"), std::string("a/b"),
                                  std::string("é"), std::string(64, 'a')})
    EXPECT_THAT(CheckPlainName("the team", name), IsRefused("the team is \"")) << name;
}

TEST(NamesTest, ARootPathStaysWithinItsRoot) {
  EXPECT_FALSE(AsRootPath("data/root://a").has_value());
  const RootPath place = AsRootPath("root://corpus/en/a.txt").value();
  EXPECT_EQ(place.root, "corpus");
  EXPECT_EQ(place.below, "en/a.txt");
  for (const char* path : {"../beside", "root://a", "root://a/b..c/d"})
    EXPECT_EQ(CheckRootPath(path), absl::OkStatus()) << path;
  for (const char* path : {"root://a/..", "root://a/b/../c", "root://a//b", "root://a/b\n"})
    EXPECT_THAT(CheckRootPath(path), IsRefused("must stay within its data root")) << path;
  EXPECT_THAT(CheckRootPath("root:///b"), IsRefused("the data root's name"));
}

TEST(SketchedStepsTest, TheFirstTwentyAndTheLastAreAmongAtMostSixty) {
  for (int steps = 1; steps <= 500; ++steps) {
    int count = 0;
    for (int step = 1; step <= steps; ++step) {
      ASSERT_TRUE(IsSketched(step, steps) || (step > 20 && step < steps)) << step << "/" << steps;
      count += IsSketched(step, steps) ? 1 : 0;
    }
    ASSERT_LE(count, 60) << steps;
  }
}

}  // namespace
}  // namespace lockstep
