#include "client/job/job_file.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/spec/run_spec.h"
#include "tests/common/support.h"

namespace lockstep {
namespace {

constexpr char kClean[] = R"(seed: 7
device: cpu
model:
  llama: {vocab_size: 101, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1,
          num_attention_heads: 2, rms_norm_eps: 0.00001}
data: {tokens: tokens.npy, sequence_length: 9}
steps: 2
batch_size: 7
optimizer:
  adamw: {lr: 0.0001}
)";

std::string CleanWith(std::string_view old_text, std::string_view new_text) {
  CHECK(std::string_view(kClean).find(old_text) != std::string_view::npos) << old_text;
  return absl::StrReplaceAll(kClean, {{old_text, new_text}});
}

std::string CleanAnd(std::string_view lines) { return absl::StrCat(kClean, lines, "\n"); }

class JobFileTest : public FolderTest {
 protected:
  using Settings = std::vector<std::string>;
  // Each is a text or a setting, and words of its error.
  using Cases = std::vector<std::pair<std::string, std::string>>;

  JobFileTest() { Put("tokens.npy"); }

  absl::StatusOr<JobFile> Read(const std::string& text, const Settings& settings = {}) const {
    return ReadJobFile(Put("job.yaml", text), settings);
  }

  v1::JobSpec Spec(const std::string& text, const Settings& settings = {}) const {
    const absl::StatusOr<JobFile> job = Read(text, settings);
    EXPECT_EQ(job.status(), absl::OkStatus()) << text;
    return job.ok() ? job->spec : v1::JobSpec();
  }

  void ExpectRefusals(const Cases& cases) const {
    for (const auto& [text, words] : cases) EXPECT_THAT(Read(text).status(), IsRefused(words));
  }
};

TEST_F(JobFileTest, ReadsFieldForField) {
  EXPECT_EQ(ProtoText(Spec(R"(
name: 2024
seed: 18446744073709551615
model: {gpt2: {n_layer: 2}}
data: {tokens: tokens.npy, sequence_length: 9, shuffle: no}
epochs: 0.5
batch_size: 1_024
precision: BF16
sharding: optimizer
labels: {keep: true, owner: Zoë}
optimizer:
  adamw:
    betas:
      - .8
      - 0.95
  groups: [{match: ["*.bias"], weight_decay: 0}]  # A comment.
)")),
            ProtoText(Proto<v1::JobSpec>(R"(
    name: "2024"
    seed: 18446744073709551615
    model { gpt2 { fields { key: "n_layer" value { number_value: 2 } } } }
    data { tokens: "tokens.npy" sequence_length: 9 shuffle: false }
    epochs: 0.5
    batch_size: 1024
    precision: BF16
    sharding: OPTIMIZER
    labels { key: "keep" value: "true" }
    labels { key: "owner" value: "Zoë" }
    optimizer { adamw { betas: [0.8, 0.95] } groups { match: "*.bias" weight_decay: 0 } })")));
}

TEST_F(JobFileTest, AFileAsPeopleSaveItReadsAsACleanOne) {
  const std::string want = ProtoText(Spec(kClean));
  for (const std::string& text : {
           "\xEF\xBB\xBF" + CleanWith("\n", "\r\n"),
           CleanWith("\n", "\r"),
           CleanWith("\n", "  \n\n"),
           absl::StrCat("---\n", kClean, "...\n"),
           CleanAnd("---"),
           CleanWith("0.0001}\n", "1e-4}"),
           CleanWith("0.00001", "1e-5"),
           CleanWith("steps: 2", "steps: 2.0"),
           CleanWith("steps: 2", "\"steps\": '2'"),
           CleanWith("cpu", "CPU"),
       })
    EXPECT_EQ(ProtoText(Spec(text)), want) << text;
  EXPECT_EQ(ProtoText(Spec(CleanWith("0.0001", "0.5"), {"optimizer.adamw.lr=1E-4"})), want);
  EXPECT_NE(ProtoText(Spec(CleanWith("0.0001", "0.5"))), want);
}

TEST_F(JobFileTest, ReadsJsonThatIsIndentedWithTabs) {
  const v1::JobSpec spec = Spec(
      "{\n\t\"model\": {\"llama\": {}},\n\t\"steps\":1e3,\n\t\"batch_size\": 2,\n"
      "\t\"data\": {\"tokens\": \"tokens.npy\", \"sequence_length\": 9},\n"
      "\t\"optimizer\": {\"sgd\": {}}\n}");
  EXPECT_EQ(spec.steps(), 1000);
  EXPECT_TRUE(spec.optimizer().has_sgd());
}

TEST_F(JobFileTest, AKindMayBeNamedAloneAndAMappingLeftEmpty) {
  const v1::JobSpec spec = Spec(R"(
model: {layers: [relu, {tanh: }]}
loss: mse
data: {synthetic: {samples: 4, shape: [2]}}
steps: 1
batch_size: 2
optimizer:
  sgd:
)");
  EXPECT_EQ(ProtoText(spec.model()),
            ProtoText(Proto<v1::Model>("layers { relu {} } layers { tanh {} }")));
  EXPECT_TRUE(spec.loss().has_mse());
  EXPECT_TRUE(spec.optimizer().has_sgd());
}

TEST_F(JobFileTest, AModelsSettingsKeepTheirYamlTypes) {
  const v1::JobSpec spec =
      Spec(CleanWith("vocab_size: 101", R"(a: "1", b: true, c: null, d: [1, x], e: {f: 2})"));
  const auto& settings = spec.model().llama().fields();
  EXPECT_EQ(settings.at("a").string_value(), "1");
  EXPECT_TRUE(settings.at("b").bool_value());
  EXPECT_TRUE(settings.at("c").has_null_value());
  EXPECT_EQ(settings.at("d").list_value().values(1).string_value(), "x");
  EXPECT_EQ(settings.at("e").struct_value().fields().at("f").number_value(), 2);
}

TEST_F(JobFileTest, AMergedMappingYieldsToOwnKeys) {
  const v1::JobSpec spec = Spec(CleanAnd(R"(compare:
  candidates:
    - &first {name: a, threads: 2, recompute: true}
    - {<<: *first, name: b, threads: 3})"));
  EXPECT_EQ(ProtoText(spec.compare().candidates(1)),
            ProtoText(Proto<v1::JobSpec>(R"(name: "b" threads: 3 recompute: true)")));
}

TEST_F(JobFileTest, ATimeIsSecondsOrHasUnits) {
  for (const auto& [text, seconds] : {std::pair{"90", 90.0},
                                      {"1.5", 1.5},
                                      {"90s", 90.0},
                                      {"1h30m", 5400.0},
                                      {"1h 30m", 5400.0}}) {
    EXPECT_EQ(StepTimeout(Spec(CleanAnd(absl::StrCat("step_timeout: ", text)))),
              absl::Seconds(seconds))
        << text;
  }
}

TEST_F(JobFileTest, AWrongFileIsRefusedWithItsLine) {
  std::string utf16 = "\xFF\xFE";
  for (const char letter : std::string_view(kClean)) utf16 += {letter, '\0'};
  ExpectRefusals({
      {CleanWith("steps", "stpes"),
       "job.yaml: line 7: stpes is an unknown key; did you mean steps?"},
      {CleanWith("lr:", "rl:"), "line 10: optimizer.adamw.rl is an unknown key"},
      {CleanAnd("steps: 3"), "line 11: steps is given twice"},
      {CleanAnd("epochs: 3"), "epochs cannot be given with steps"},
      {CleanAnd("attention: fused"), "attention is not available in this release"},
      {CleanAnd("precision: fp8"), "this release has fp32, fp64, bf16, fp16"},
      {CleanWith("steps: 2", "steps: 2.5"), "whole number"},
      {CleanWith("steps: 2", "steps: 3000000000"), "at most 2147483647"},
      {CleanWith("seed: 7", "seed: -7"), "line 1: seed is \"-7\""},
      {CleanWith("steps: 2", "steps:"), "steps has no value"},
      {CleanWith("steps: 2", "steps: [2]"), "steps must be a single value"},
      {CleanWith("0.0001}", "'0,1'}"), "it must be a number such as 0.1"},
      {CleanWith("0.0001}", ".inf}"), "it must be a number such as 0.1"},
      {CleanWith("lr: ", "lr:"), "needs a space after the colon"},
      {CleanAnd("recompute: maybe"), "it must be true or false"},
      {CleanAnd("mesh: 2"), "mesh must be a mapping"},
      {CleanAnd("gather_groups: '*'"), "gather_groups must be a list"},
      {CleanAnd("step_timeout: soon"), "give seconds, or a time"},
      {CleanAnd("loss: {mse: {reduction: sum}}"), "nothing can be set here"},
      {CleanAnd("---\nsteps: 3"), "line 12: a second YAML document"},
      {CleanWith("  adamw", "\tadamw"), "tabs"},
      {CleanWith("steps: ", "steps:\u00a0"), "no-break spaces"},
      {absl::StrCat("```yaml\n", kClean, "```\n"), "remove the lines of backticks"},
      {utf16, "save the file as UTF-8"},
      {CleanAnd("name: caf\xE9"), "line 11: this is not UTF-8"},
      {absl::StrCat(kClean, "labels: ", std::string(5000, '[')), "line 11"},
      {"", "the file is empty"},
      {"# Only a comment.\n", "the file is empty"},
  });
}

TEST_F(JobFileTest, ARefusalListsAllUnknownKeysAndBadValues) {
  EXPECT_THAT(Read(R"(stpes: 2
batch_size: many
optimizer:
  adamw: {betas: [0.9, high], gamma: 1, delta: 2}
  lr: 0.1
mesh: 4
seed: 1
seed: 2
)")
                  .status()
                  .message(),
              testing::EndsWith(R"(job.yaml: 8 errors:
  line 8: seed is given twice; keep one
  line 1: stpes is an unknown key; did you mean steps?
  line 2: batch_size is "many"; it must be a whole number
  line 4: optimizer.adamw.betas[1] is "high"; it must be a number such as 0.1 or 1e-4
  line 4: optimizer.adamw.gamma is an unknown key; the keys here are lr, betas, eps, weight_decay, amsgrad
  line 4: optimizer.adamw.delta is an unknown key
  line 5: optimizer.lr is an unknown key; did you mean optimizer.adamw.lr or optimizer.sgd.lr or optimizer.muon.lr?
  line 6: mesh must be a mapping, such as {key: value}, but is "4")"));
}

TEST_F(JobFileTest, ARefusalOfAHugeFileStaysShort) {
  std::string text = "steps: " + std::string(100'000, 'x') + "\n";
  for (int key = 0; key < 2000; ++key) absl::StrAppend(&text, "key", key, ": 1\n");
  const absl::Status status = Read(text).status();
  EXPECT_THAT(status, IsRefused("at least 1000 errors"));
  EXPECT_LT(status.message().size(), 9000);
}

TEST_F(JobFileTest, TheNamesOfTransformersAndTrlPointToOurs) {
  ExpectRefusals({
      {CleanAnd("gradient_accumulation_steps: 4"),
       "gradient_accumulation_steps is an unknown key; give the samples of a whole update as "
       "batch_size, and those of one forward as micro_batch_size"},
      {CleanWith("lr:", "learning_rate:"), "; use optimizer.adamw.lr or"},
      {CleanAnd("  max_grad_norm: 1"), "; use optimizer.clip_norm"},
      {CleanAnd("bf16: true"), "; use `precision: bf16`"},
      {CleanAnd("max_seq_length: 8"), "; use data.sequence_length"},
      {CleanAnd("lora_r: 8"), "; use model.lora.rank"},
      {CleanAnd("ddp_timeout: 8"), "; use step_timeout"},
      {CleanAnd("ddp_backend: gloo"), "; remove it; mesh.replicate gives DDP"},
  });
}

TEST_F(JobFileTest, AnUnknownKeyGetsNoFarFetchedGuess) {
  ExpectRefusals({
      {CleanAnd("temperature_schedule: 1"), "unknown key; the keys here are name, labels,"},
      {CleanAnd("sequence_length: 8"), "did you mean data.sequence_length?"},
      {CleanAnd("  precision: bf16"), "did you mean precision at the top?"},
      {CleanAnd("frozen: true"), "did you mean optimizer.groups[i].frozen?"},
  });
}

TEST_F(JobFileTest, JsonMayEscapeACharacterAsASurrogatePair) {
  const std::string json = R"({"model": {"llama": {}}, "steps": 1, "batch_size": 2,
    "data": {"tokens": "tokens.npy", "sequence_length": 9}, "optimizer": {"sgd": {}},
    "name": "\ud83d\ude00\uD83D\uDE80 \u00e9\ud55c", "labels": {"\ud83d\ude00": "\\ud83d\\ude00"}})";
  const v1::JobSpec spec = Spec(json);
  EXPECT_EQ(spec.name(), "😀🚀 é한");
  EXPECT_EQ(spec.labels().at("😀"), R"(\ud83d\ude00)");
  EXPECT_EQ(Spec(CleanAnd(R"(name: '\ud83d\ude00')")).name(), R"(\ud83d\ude00)");
  ExpectRefusals({
      {absl::StrReplaceAll(json, {{"labels", "lables"}}), "line 3: lables is an unknown key"},
      {CleanAnd(R"(name: "\ud83d")"), "write the character itself"},
      {absl::StrReplaceAll(json, {{"{}}", "{},}"}}), "not valid JSON: parse error at line 1"},
  });
}

TEST_F(JobFileTest, AFileBeyondTheLimitsIsRefused) {
  // Each list holds the one before it ten times, so the last has a million values.
  std::string aliases = "a0: &a0 1";
  for (int level = 1; level <= 6; ++level) {
    absl::StrAppend(&aliases, ", a", level, ": &a", level, " [");
    for (int i = 0; i < 10; ++i) absl::StrAppend(&aliases, "*a", level - 1, i < 9 ? ", " : "]");
  }
  ExpectRefusals({
      {CleanWith("vocab_size: 101", aliases), "past the limit of 100000 values"},
      {CleanWith("vocab_size: 101", "a: &loop [*loop]"), "nested more than 24 deep"},
      {CleanAnd("#" + std::string(1 << 20, ' ')), "the limit is 1048576"},
  });
}

TEST_F(JobFileTest, AWrongJobIsRefusedByField) {
  ExpectRefusals({
      {CleanWith("steps: 2\n", ""), "job.yaml: steps is missing"},
      {CleanAnd("cut: {data: 8}"), "use a cut.data from 1 to 7"},
      {CleanAnd("cut: {data: 2}\nmesh: {shard: 3}"), "mesh.shard is 3"},
      {CleanAnd("cut: {data: 2}\nmicro_batch_size: 2"), "disagree"},
      {CleanAnd("mesh: {tensor: 2}\ncut: {tensor: 1}"), "mesh.tensor is 2, but cut.tensor 1"},
      {CleanWith("0.0001", "-1"), "optimizer.adamw.lr is -1"},
      {CleanAnd("  schedule: {min_lr_ratio: 0.1}"), "no effect without a decay"},
      {CleanAnd("compare: {candidates: [{name: ../up}]}"), "cannot name a folder"},
      {CleanWith("tokens.npy", "nowhere.npy"), "data.tokens: cannot open"},
      {CleanAnd("compare: {candidates: [{recorded: nowhere}]}"),
       "recorded: nowhere has no trace.json"},
  });
  EXPECT_THAT(Read(kClean, {"model={hugging_face: nowhere}"}).status(),
              IsRefused("model.hugging_face: cannot read the folder"));
}

TEST_F(JobFileTest, SettingsReplaceRemoveAndIndex) {
  const v1::JobSpec spec =
      Spec(CleanAnd("mesh: {replicate: 2}\ncompare: {candidates: [{name: a}, {name: b}]}"),
           {"seed=null", "epochs=2", "mesh={shard: 3}", "compare.candidates.1.threads=2",
            "model.llama.vocab_size=50", "labels.git.branch=a=b"});
  EXPECT_FALSE(spec.has_seed());
  EXPECT_EQ(spec.epochs(), 2);
  EXPECT_EQ(MeshText(spec.mesh()), "shard=3");
  EXPECT_EQ(ProtoText(spec.compare()),
            ProtoText(Proto<v1::Compare>(
                R"(candidates { name: "a" } candidates { name: "b" threads: 2 })")));
  EXPECT_EQ(spec.model().llama().fields().at("vocab_size").number_value(), 50);
  EXPECT_EQ(spec.model().llama().fields().at("hidden_size").number_value(), 8);
  EXPECT_EQ(spec.labels().at("git.branch"), "a=b");
}

TEST_F(JobFileTest, AWrongSettingIsRefusedByName) {
  for (const auto& [setting, words] : Cases{
           {"steps", "--set steps: write it as a.b=value"},
           {"step=3", "--set step=3: step is an unknown key; did you mean steps?"},
           {"steps.first=3", "steps has no parts"},
           {"optimizer.groups.0.frozen=true", "optimizer.groups has 0 entries"},
       })
    EXPECT_THAT(Read(kClean, {setting}).status(), IsRefused(words));
}

TEST_F(JobFileTest, PathsStartAtTheJobFileAndDataRootsAreNotUploaded) {
  Put("my model/config.json");
  Put("my model/model.safetensors");
  const JobFile job = Read(CleanAnd("validation: {data: {tokens: root://shared/val.npy}}"),
                           {"model={hugging_face: my model}"})
                          .value();
  std::vector<std::string> files;
  for (const v1::LocalFile& file : job.inputs.files()) {
    files.push_back(absl::StrCat(file.path(), ":", file.member()));
    EXPECT_TRUE(file.location().starts_with((folder_ / file.path()).string())) << file.location();
  }
  EXPECT_THAT(files,
              ElementsAre("my model:config.json", "my model:model.safetensors", "tokens.npy:"));
  EXPECT_THAT(job.data_roots, ElementsAre("shared"));
}

TEST(ParseMeshTest, TakesEachAxisOnce) {
  EXPECT_EQ(MeshText(ParseMesh("shard=3, replicate = 2").value()), "replicate=2,shard=3");
  for (const char* text : {"", "2", "shard=", "shard=2,shard=3"})
    EXPECT_THAT(ParseMesh(text).status(), IsRefused("name each axis once")) << text;
  EXPECT_THAT(ParseMesh("shards=2").status(), IsRefused("did you mean shard?"));
}

TEST_F(JobFileTest, ATokenizerIsBytesOrAFolder) {
  Put("book.txt");
  Put("words/tokenizer.json");
  Put("words/additional_chat_templates/tools.jinja");
  const std::string text = CleanWith("tokens: tokens.npy", "text: book.txt, tokenizer: words");
  EXPECT_EQ(Spec(text).data().tokenizer_folder(), "words");
  EXPECT_EQ(Read(text).value().inputs.files().size(), 3);
  const v1::Data bytes = Spec(text, {"data.tokenizer=Bytes"}).data();
  EXPECT_EQ(bytes.tokenizer(), v1::Data::BYTES);
  EXPECT_FALSE(bytes.has_tokenizer_folder());
  EXPECT_FALSE(Spec(text, {"data.tokenizer=bytes", "data.tokenizer=words"}).data().has_tokenizer());
}

TEST_F(JobFileTest, ASweepHasDottedKeysThatASettingCanReplace) {
  const std::string text = CleanAnd("sweep:\n  optimizer.adamw.lr: [1e-4, 3e-4]");
  EXPECT_EQ(Read(text).value().plan.runs.size(), 2);
  EXPECT_EQ(Read(text, {"sweep.optimizer.adamw.lr=[1, 2, 3]"}).value().plan.runs.size(), 3);
  EXPECT_EQ(Read(text, {"sweep="}).value().plan.runs.at(0).name(), "main");
  EXPECT_THAT(Read(text, {"optimizer.adamw.lr=1"}).status(), IsRefused("the sweep replaces it"));
  ExpectRefusals({{CleanAnd("sweep: {optimizer: {adamw: {lr: [1]}}}"), "under a dotted path"}});
}

}  // namespace
}  // namespace lockstep
