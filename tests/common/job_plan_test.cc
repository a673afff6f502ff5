#include "common/spec/job_plan.h"

#include "common/spec/fork_spec.h"
#include "common/spec/run_spec.h"
#include "google/protobuf/util/json_util.h"
#include "tests/common/jobs.h"

namespace lockstep {
namespace {

JobPlan PlanOf(const std::string& changes, const std::string& without = "") {
  return PlanJob(Job(kLanguageJob, changes, without)).value();
}

TEST(JobPlanTest, TheReferenceHasOneRankAndAllRunsShareTheDataCut) {
  const JobPlan plan = PlanOf(R"(
    mesh { shard: 2 }
    compare { candidates {} candidates { name: "wide" mesh { replicate: 4 } } })");
  std::vector<std::string> runs;
  for (const v1::JobSpec& run : plan.runs) {
    runs.push_back(run.name() + ": " + MeshText(run.mesh()) + ", " + CutText(run.cut()));
    EXPECT_FALSE(run.has_compare());
  }
  EXPECT_THAT(runs, ElementsAre("reference: 1 rank, cut.data 4", "candidate-1: shard=2, cut.data 4",
                                "wide: replicate=4, cut.data 4"));
  EXPECT_THAT(plan.warnings, IsEmpty());
}

TEST(JobPlanTest, ACandidateReplacesATopLevelFieldWhole) {
  const JobPlan plan = PlanOf(R"(
    optimizer { adamw { lr: 0.5 } clip_norm: 1 }
    compare { candidates { optimizer { adamw { eps: 1 } } } })");
  EXPECT_EQ(plan.runs[0].optimizer().adamw().lr(), 0.5);
  EXPECT_EQ(plan.runs[1].optimizer().adamw().lr(), 1e-3);
  EXPECT_FALSE(plan.runs[1].optimizer().has_clip_norm());
  EXPECT_THAT(plan.warnings,
              ElementsAre("candidate-1 differs from the reference by construction (optimizer)"));
}

TEST(JobPlanTest, ACandidateMayStateTheCutInTheOtherWay) {
  const auto cuts = [](const char* changes) {
    const JobPlan plan = PlanOf(changes);
    return std::vector{plan.runs[0].cut().data(), plan.runs[1].cut().data()};
  };
  EXPECT_THAT(cuts("micro_batch_size: 2 compare { candidates { cut { data: 3 } } }"),
              ElementsAre(4, 3));
  EXPECT_THAT(cuts("cut { data: 3 } compare { candidates { micro_batch_size: 1 } }"),
              ElementsAre(3, 8));
}

TEST(JobPlanTest, DifferencesAreSortedIntoTaskAndRounding) {
  const JobPlan plan = PlanOf(R"(compare {
    candidates { mesh { shard: 2 } sharding: OPTIMIZER recompute: true max_attempts: 1 }
    candidates { seed: 1 batch_size: 4 precision: BF16 cut { data: 4 } }
    candidates { reduction: NATIVE threads: 2 } })");
  const std::vector<v1::JobSpec>& runs = plan.runs;
  EXPECT_THAT(TaskDifferences(runs[0], runs[1]), IsEmpty());
  EXPECT_THAT(RoundingDifferences(runs[0], runs[1]), IsEmpty());
  EXPECT_THAT(TaskDifferences(runs[0], runs[2]), ElementsAre("seed", "batch_size"));
  EXPECT_THAT(RoundingDifferences(runs[0], runs[2]), ElementsAre("cut", "precision"));
  EXPECT_THAT(RoundingDifferences(runs[0], runs[3]), ElementsAre("threads", "reduction"));
  EXPECT_THAT(RoundingDifferences(runs[3], runs[3]), ElementsAre("reduction"));
}

TEST(JobPlanTest, WarnsOfWhatCannotWorkAsAsked) {
  EXPECT_THAT(PlanOf("arithmetic: VENDOR compare { candidates { threads: 2 } require: IDENTICAL }")
                  .warnings,
              ElementsAre(HasSubstr("rounds differently from the reference (threads)")));
  EXPECT_THAT(PlanOf("compare { candidates { threads: 2 } }").warnings, IsEmpty());
  const auto portable = PlanOf("arithmetic: PORTABLE compare { candidates { threads: 2 } }").runs;
  EXPECT_THAT(RoundingDifferences(portable[0], portable[1]), IsEmpty());
  EXPECT_THAT(PlanOf("audit { every: 1 }").warnings, ElementsAre(HasSubstr("no second device")));
  EXPECT_THAT(PlanOf("audit { every: 1 } mesh { shard: 2 }").warnings, IsEmpty());
}

TEST(JobPlanTest, ATraceSuppliesTheWeightsAndBatchesOfAllRuns) {
  const JobPlan plan = PlanOf(R"(
    model { hugging_face: "gpt2" }
    profile { steps: [1, 2] }
    mesh { shard: 2 }
    compare { candidates { name: "mine" recorded: "trace" } candidates {} })",
                              "data");
  ASSERT_EQ(plan.runs.size(), 3);
  for (const v1::JobSpec& run : plan.runs) {
    EXPECT_EQ(ProtoText(run.data()),
              ProtoText(Proto<v1::Data>(R"(tensors: "trace/batches.safetensors" shuffle: false)")));
    EXPECT_EQ(ProtoText(run.model()), ProtoText(Proto<v1::Model>(R"(
      hugging_face: "gpt2" init: RANDOM
      weights { from: "trace/initial.safetensors" all_buffers: true })")));
    EXPECT_EQ(run.has_profile(), !run.has_recorded());
  }
  EXPECT_EQ(plan.runs[1].name(), "mine");
  EXPECT_EQ(RankCount(plan.runs[1].mesh()), 1);
  EXPECT_THAT(plan.warnings, IsEmpty());
  EXPECT_THAT(PlanOf(R"(compare { candidates { recorded: "trace" } })").warnings,
              ElementsAre(HasSubstr("take the place of data")));
}

TEST(JobPlanTest, RefusesAWrongComparison) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"compare {}", "compare.candidates has 0 entries"},
      {"compare { candidates {} require: 9 }", "compare.require has a value"},
      {"compare { candidates { steps: 0 } }", "run candidate-1: steps is 0"},
      {"compare { candidates { compare {} } }", "has a compare of its own"},
      {"compare { candidates { priority: 1 } }", "priority is the whole job's"},
      {R"(compare { candidates { name: "reference" } })", "two runs have the name \"reference\""},
      {R"(compare { candidates { name: ".." } })", "cannot name a folder"},
      {R"(compare { candidates { name: "" } })", "cannot name a folder"},
      {R"(name: "a\nb")", "name must be one line"},
      {"name: '" + std::string(201, 'a') + "'", "at most 200 bytes"},
      {"labels { key: 'a' value: '" + std::string(64 << 10, 'a') + "' }", "larger than 64 KiB"},
      {R"(recorded: "t")", "recorded applies only to one of compare.candidates"},
      {R"(compare { reference { recorded: "t" } candidates {} })", "recorded applies only to"},
      {R"(compare { candidates { recorded: "t" } candidates { recorded: "u" } })",
       "two candidates are recorded"},
      {R"(compare { candidates { recorded: "t" threads: 2 } })",
       "a folder and a name, and nothing else"},
      {R"(compare { candidates { recorded: "t" } require: IDENTICAL })", "has no fingerprints"},
      {R"(epochs: 1 compare { candidates { recorded: "t" } })", "epochs does not apply"},
  };
  for (const auto& [changes, words] : cases)
    EXPECT_THAT(PlanJob(Job(kLanguageJob, changes)).status(), IsRefused(words)) << words;
}

TEST(JobPlanTest, AnErrorOfSeveralRunsIsListedOnce) {
  const v1::JobSpec job = Job(kLanguageJob, R"(
    threads: 0 mesh { shard: 0 }
    compare { candidates { name: "a" } candidates { name: "a/b" steps: 0 } })");
  EXPECT_EQ(PlanJob(job).status().message(), R"(4 errors:
  compare: the run name "a/b" cannot name a folder; choose another
  threads is 0; it must be from 1 to 1024
  run a and 1 more: mesh.shard is 0; it must be from 1 to 65536
  run a/b: steps is 0; it must be from 1 to 1000000000)");
}

TEST(JobPlanTest, RefusesMoreCandidatesOrLabelsThanTheLimits) {
  v1::JobSpec job = Job(kLanguageJob);
  for (int i = 0; i < 100; ++i) job.mutable_compare()->add_candidates();
  for (int i = 0; i < 256; ++i) (*job.mutable_labels())[std::to_string(i)] = "";
  EXPECT_EQ(PlanJob(job).status(), absl::OkStatus());
  (*job.mutable_labels())["more"] = "";
  EXPECT_THAT(PlanJob(job).status(), IsRefused("labels has more than 256"));
  job.mutable_compare()->add_candidates();
  EXPECT_THAT(PlanJob(job).status(), IsRefused("has 101 entries; give 1 to 100"));
}

// Returns the language job with a sweep, which is given as JSON.
v1::JobSpec Swept(const std::string& sweep, const std::string& changes = "") {
  v1::JobSpec job;
  EXPECT_EQ(google::protobuf::util::JsonStringToMessage(R"({"sweep": )" + sweep + "}", &job),
            absl::OkStatus());
  job.MergeFrom(Job(kLanguageJob, changes));
  return job;
}

std::vector<std::string> NamesOfSweep(const std::string& sweep) {
  const JobPlan plan = PlanJob(Swept(sweep)).value();
  std::vector<std::string> names;
  names.reserve(plan.runs.size());
  for (const v1::JobSpec& run : plan.runs) names.push_back(run.name());
  return names;
}

TEST(JobPlanTest, TheRunsOfASweepHaveTellingNamesThatAreSafeAndDistinct) {
  EXPECT_THAT(NamesOfSweep(R"({"optimizer.adamw.lr": [1e-5, 3e-4], "batch_size": [4]})"),
              ElementsAre("batch_size=4,lr=1e-05", "batch_size=4,lr=0.0003"));
  EXPECT_THAT(NamesOfSweep(R"({"mesh": [{"shard": 2, "replicate": 2}, {}, null]})"),
              ElementsAre("mesh=replicate-2+shard-2", "mesh=default", "mesh=none"));
  EXPECT_THAT(NamesOfSweep(R"({"mesh.tensor": [1], "cut.tensor": [2]})"),
              ElementsAre("cut.tensor=2,mesh.tensor=1"));
  EXPECT_THAT(NamesOfSweep(R"({"data.tokens": ["../a b.npy", "/c/.."]})"),
              ElementsAre("tokens=a_b.npy", "tokens=.."));
  EXPECT_THAT(NamesOfSweep(R"({"data.tokens": ["a/t.npy", "b/T.npy"]})"),
              ElementsAre("tokens=no1", "tokens=no2"));
}

TEST(JobPlanTest, ASweepTakesValuesAsAJobFileSpellsThem) {
  const JobPlan plan = PlanJob(Swept(R"({
      "precision": ["bf16"], "step_timeout": ["2m"], "seed": ["18446744073709551615"],
      "optimizer.adamw.betas": [[0.5, 0.6]], "model.llama.rope.theta": [5],
      "optimizer.groups.0.lr_scale": [2], "optimizer.schedule": [{"decay": "Cosine"}]})",
                                     R"(optimizer { groups { match: "*" } })"))
                           .value();
  const v1::JobSpec& run = plan.runs.at(0);
  EXPECT_EQ(run.precision(), v1::JobSpec::BF16);
  EXPECT_EQ(run.step_timeout().seconds(), 120);
  EXPECT_EQ(run.seed(), UINT64_MAX);
  EXPECT_THAT(run.optimizer().adamw().betas(), ElementsAre(0.5, 0.6));
  EXPECT_EQ(
      run.model().llama().fields().at("rope").struct_value().fields().at("theta").number_value(),
      5);
  EXPECT_EQ(run.optimizer().groups(0).lr_scale(), 2);
  EXPECT_EQ(run.optimizer().schedule().decay(), v1::Optimizer::Schedule::COSINE);
}

TEST(JobPlanTest, ABadSweepIsRefusedByItsPath) {
  for (const auto& [sweep, words] : std::vector<std::pair<std::string, std::string>>{
           {R"({"optimizer.adamw.lrr": [1]})", "sweep: optimizer.adamw.lrr: lrr is an unknown key"},
           {R"({"": [1]})", "is an unknown key"},
           {R"({"steps": []})", "steps has no values"},
           {R"({"steps": [1.5]})", "steps: a value must be a whole number"},
           {R"({"seed": [1e19]})", "in quotes"},
           {R"({"steps": [2, 2]})", "values 1 and 2 are equal"},
           {R"({"steps": [2], "epochs": [1]})", "both steps and epochs"},
           {R"({"steps": [2, 0]})", "run steps=0: steps is 0"},
           {R"({"precision": ["fp8"]})", "one of fp32"},
           {R"({"optimizer.adamw.betas": [0.9, 0.99]})", "must itself be a list"},
           {R"({"optimizer.groups.0.frozen": [true]})", "has 0 entries"},
           {R"({"priority": [1, 2]})", "belongs to the whole job"},
           {R"({"steps": [1,2,3,4,5], "seed": [1,2,3,4,5], "threads": [1,2,3,4,5]})",
            "125 combinations, and a job has at most 100"}})
    EXPECT_THAT(PlanJob(Swept(sweep)).status(), IsRefused(words));
  EXPECT_THAT(PlanJob(Swept(R"({"steps": [2]})", "compare { candidates {} }")).status(),
              IsRefused("sweep and compare exclude each other"));
}

TEST(JobPlanTest, NoStepMayStartBeforeTheFirstSample) {
  const v1::JobSpec job = Job(kLanguageJob, "data { offset: -16 }");
  EXPECT_THAT(PlanJob(job, /*start_step=*/1).status(), IsRefused("give at least -8"));
  EXPECT_EQ(PlanJob(job, /*start_step=*/2).status(), absl::OkStatus());
}

TEST(JobPlanTest, AForkOntoAGpuGivesUpPortableArithmetic) {
  const v1::JobSpec parent = PlanOf("arithmetic: PORTABLE").runs[0];
  v1::JobSpec fork = parent;
  fork.clear_arithmetic();
  EXPECT_EQ(WithoutStaleFields(fork, parent).arithmetic(), v1::JobSpec::PORTABLE);
  fork.set_device(v1::CUDA);
  EXPECT_EQ(WithoutStaleFields(fork, parent).arithmetic(), v1::JobSpec::VENDOR);
}

}  // namespace
}  // namespace lockstep
