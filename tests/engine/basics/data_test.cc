// The order of samples, and how tokens, text and tensors become the rows of a batch.
#include <zip.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "common/spec/local_file.h"
#include "common/status.h"
#include "gtest/gtest.h"
#include "tests/engine/basics/test_files.h"
#include "worker/engine/data/order.h"
#include "worker/engine/data/samples.h"
#include "worker/engine/data/table.h"

namespace lockstep {
namespace {

std::vector<int64_t> Epoch(int64_t epoch, int64_t samples, std::optional<uint64_t> seed) {
  std::vector<int64_t> order(samples);
  for (int64_t i = 0; i < samples; ++i) order[i] = SampleAt(epoch * samples + i, samples, seed);
  return order;
}

TEST(OrderTest, EachEpochIsAPermutationOfItsOwn) {
  for (const int64_t samples : {1, 2, 3, 4, 16, 17, 1000}) {
    EXPECT_TRUE(std::ranges::is_permutation(Epoch(5, samples, 7), Epoch(0, samples, std::nullopt)));
  }
  EXPECT_TRUE(std::ranges::is_sorted(Epoch(3, 100, std::nullopt)));
  EXPECT_NE(Epoch(0, 100, 7), Epoch(1, 100, 7));
  EXPECT_NE(Epoch(0, 100, 7), Epoch(0, 100, 8));
}

TEST(OrderTest, AllOrdersAreAboutAsLikely) {
  std::map<std::vector<int64_t>, int> counts;
  for (int epoch = 0; epoch < 24'000; ++epoch) ++counts[Epoch(epoch, 4, 7)];
  ASSERT_EQ(counts.size(), 24);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 150);
}

// The inputs of a language model with a vocabulary of 200 and at most 8 positions.
std::vector<Input> LanguageInputs() {
  const std::vector<Bounds> shape = {{}, {1, 8}};
  return {{.name = "input_ids", .shape = shape, .elements = {0, 199}},
          {.name = "labels",
           .shape = shape,
           .elements = {0, 199},
           .is_label = true,
           .has_first_shape = true},
          {.name = "attention_mask", .shape = shape, .elements = {0, 1}, .is_optional = true}};
}

class SamplesTest : public testing::Test {
 protected:
  SamplesTest() {
    source_.spec.set_sequence_length(4);
    source_.model_folder = "model";
  }

  absl::StatusOr<Samples> OpenTokens(const Integers& ids) {
    source_.spec.set_tokens("ids.npy");
    return Open("ids.npy",
                NpyFile("<i2", absl::StrCat("(", ids.size(), ",)"), LittleEndian(ids, 2)));
  }

  absl::StatusOr<Samples> OpenText(const std::string& name, std::string_view content) {
    source_.spec.set_text(name);
    return Open(name, content);
  }

  absl::StatusOr<Samples> OpenTensors(const std::vector<SafetensorsEntry>& entries) {
    source_.spec.set_tensors("rows.safetensors");
    return Open("rows.safetensors", SafetensorsFile(entries));
  }

  // Its tokens are a, b and ab, with the ids 0, 1 and 2, and the added <end> with the id 3.
  void AddTokenizer() {
    AddInput(inputs_, "model", R"({
      "added_tokens": [{"id": 3, "content": "<end>"}],
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    })",
             "tokenizer.json");
  }

  static Integers TokensOf(const Samples& samples, const Integers& rows) {
    return IntegersOf(samples.Read(rows, /*seed=*/0, /*position=*/0).value()[0]);
  }

  std::vector<Input> wanted_ = LanguageInputs();
  FirstStep step_;
  std::vector<std::string> warnings_;
  TextSource source_;
  TextWork::Kind work_ = TextWork::kRead;

 private:
  absl::StatusOr<Samples> Open(const std::string& name, std::string_view content) {
    AddInput(inputs_, name, content);
    if (source_.spec.has_text() && work_ == TextWork::kRead) {
      const Path tokens = NewTestPath();
      ASSIGN_OR_RETURN(source_.ids, AcceptedTokens(wanted_));
      RETURN_IF_ERROR(Within("data.text", StoreTokens(source_, inputs_, tokens)).status());
      inputs_.Add(name, TokensMember(source_.spec), tokens);
    }
    ASSIGN_OR_RETURN(Samples samples, Samples::Open("data", source_, wanted_, inputs_, {work_}));
    RETURN_IF_ERROR(samples.Verify(step_, warnings_));
    return samples;
  }

  Inputs inputs_;
};

TEST_F(SamplesTest, TokensAreCutIntoRowsThatAreTheirOwnLabels) {
  const Samples samples = OpenTokens({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14}).value();
  EXPECT_EQ(samples.size(), 3);
  const Batch batch = samples.Read(Integers{2, 0}, /*seed=*/0, /*position=*/0).value();
  EXPECT_EQ(batch[0].sizes().vec(), Integers({2, 4}));
  EXPECT_EQ(batch[0].scalar_type(), at::kLong);
  EXPECT_EQ(IntegersOf(batch[0]), Integers({8, 9, 10, 11, 0, 1, 2, 3}));
  EXPECT_TRUE(batch[1].equal(batch[0]));
  EXPECT_FALSE(batch[2].defined());
}

TEST_F(SamplesTest, TokensThatTheModelCannotTakeAreRefused) {
  EXPECT_THAT(OpenTokens({1, 2, 3}).status(), IsRefusal("data.tokens: ids.npy has 3 tokens"));
  EXPECT_THAT(OpenTokens({0, 0, 0, 0, 0, 200, 0, 0}).status(),
              IsRefusal("sample 1 holds 200, but the model takes 0 to 199"));
  source_.spec.set_sequence_length(9);
  EXPECT_THAT(OpenTokens(Integers(9)).status(),
              IsRefusal("the sequence_length, the model takes at most 8"));
}

TEST_F(SamplesTest, DocumentsArePackedAcrossRowsAndEachEndsInOneEndToken) {
  AddTokenizer();
  source_.end_token = 3;
  const Samples samples = OpenText("a.jsonl", R"({"text": "aab"}
                                                 {"text": "bb<end>"}
                                                 {"text": ""}
                                                 {"text": "abab"})")
                              .value();
  EXPECT_EQ(samples.size(), 2);
  EXPECT_EQ(TokensOf(samples, {0, 1}), Integers({0, 2, 3, 1, 1, 3, 3, 2}));
}

TEST_F(SamplesTest, BytesAreTokensAndOnlyJsonLinesGetALineFeed) {
  source_.spec.set_tokenizer(v1::Data::BYTES);
  EXPECT_EQ(TokensOf(OpenText("a.txt", "\ufeffx\r\n\u00e9").value(), {0}),
            Integers({'x', '\n', 0xC3, 0xA9}));
  EXPECT_EQ(OpenText("a.txt", "1234567").value().size(), 1);
  source_.spec.set_field("body");
  EXPECT_EQ(TokensOf(OpenText("a.jsonl", "{\"body\": \"x\"}\n{\"body\": \"y\"}").value(), {0}),
            Integers({'x', '\n', 'y', '\n'}));
}

TEST_F(SamplesTest, CountingSeesAllTokensAndCheckingAllLines) {
  AddTokenizer();
  source_.end_token = 3;
  std::string lines;
  for (int i = 0; i < 10; ++i) lines += "{\"text\": \"ab\"}\n";
  work_ = TextWork::kCount;
  EXPECT_EQ(OpenText("a.jsonl", lines).value().size(), 5);
  work_ = TextWork::kCheck;
  EXPECT_THAT(OpenText("a.jsonl", lines + "{").status(), IsRefusal("data.text: a.jsonl: line 11"));
}

TEST_F(SamplesTest, TextThatCannotBeTokenisedIsRefused) {
  EXPECT_THAT(OpenText("a.txt", "abab").status(), IsRefusal("model has no tokenizer.json"));
  AddTokenizer();
  EXPECT_THAT(OpenText("a.txt", "").status(), IsRefusal("has 0 tokens"));
  EXPECT_THAT(OpenText("a.json", "{}").status(), IsRefusal("name it *.jsonl"));
  EXPECT_THAT(OpenText("a.jsonl", "{}").status(), IsRefusal("eos_token_id"));
  source_.spec.set_tokenizer(v1::Data::BYTES);
  EXPECT_THAT(OpenText("a.txt", "🎉").status(),
              IsRefusal("the token 240, but the model's vocab_size is 200"));
}

SafetensorsEntry TwoColumns(const std::string& name, const Integers& values) {
  return {name, "I16", {std::ssize(values) / 2, 2}, LittleEndian(values, 2)};
}

TEST_F(SamplesTest, TensorsGoToTheModelsInputsByName) {
  const Samples samples =
      OpenTensors({TwoColumns("attention_mask", {1, 1, 1, 0}),
                   TwoColumns("labels", {1, 2, 3, -100}), TwoColumns("input_ids", {5, 6, 7, 8})})
          .value();
  const Batch batch = samples.Read(Integers{1}, /*seed=*/0, /*position=*/0).value();
  EXPECT_EQ(IntegersOf(batch[0]), Integers({7, 8}));
  EXPECT_EQ(IntegersOf(batch[1]), Integers({3, -100}));
  EXPECT_EQ(IntegersOf(batch[2]), Integers({1, 0}));
}

TEST_F(SamplesTest, TensorsThatDoNotFitTheModelAreRefused) {
  const SafetensorsEntry ids = TwoColumns("input_ids", {1, 2});
  const SafetensorsEntry labels = TwoColumns("labels", {1, 2});
  const std::vector<std::pair<std::vector<SafetensorsEntry>, std::string>> cases = {
      {{ids}, "rows.safetensors has no labels"},
      {{ids, labels, TwoColumns("extra", {1, 2})}, "has a tensor extra"},
      {{ids, TwoColumns("labels", {1, 2, 3, 4})}, "does not go with input_ids's [1, 2]"},
      {{TwoColumns("input_ids", {1, -100}), labels}, "input_ids: sample 0 holds -100"},
      {{ids, {"labels", "F16", {1, 2}, labels.data}}, "the model takes integers"},
      {{ids, {"labels", "I16", {2}, labels.data}}, "the model takes 2 dims"}};
  for (const auto& [entries, message] : cases)
    EXPECT_THAT(OpenTensors(entries).status(), IsRefusal(message));
}

TEST_F(SamplesTest, OneRefusalListsAllThatIsWrong) {
  wanted_.push_back({.name = "weights", .dtype = at::kFloat, .shape = {{}, {3, 3}}});
  wanted_.push_back({.name = "spans", .shape = {{}}});
  EXPECT_THAT(
      OpenTensors({TwoColumns("input_ids", {1, 2, 3, 200}), TwoColumns("label", {1, 2}),
                   TwoColumns("mask", {1, 2}), TwoColumns("weights", {1, 2})})
          .status(),
      testing::AllOf(
          IsRefusal("data.tensors: 6 errors:"),
          IsRefusal(
              "has no labels, spans; the model takes input_ids, labels, attention_mask (optional), "
              "weights, spans, and the file has input_ids, label, mask, weights"),
          IsRefusal("has the tensors label, mask, but"),
          IsRefusal("weights: it has the shape [1, 2], but in dim 1 the model takes exactly 3"),
          IsRefusal("weights: it has the dtype I16, but the model takes floats, such as F32"),
          IsRefusal("weights has the shape [1, 2], which does not go with input_ids's [2, 2]"),
          IsRefusal("input_ids: sample 1 holds 200, but the model takes 0 to 199")));
  wanted_ = LanguageInputs();
  EXPECT_THAT(
      OpenTensors({TwoColumns("input_ids", {1, 200}), TwoColumns("labels", {-1, 2})}).status(),
      testing::AllOf(IsRefusal("input_ids: sample 0 holds 200"),
                     IsRefusal("labels: sample 0 holds -1")));
}

TEST_F(SamplesTest, TokensMustAlsoFitAsLabels) {
  wanted_[1].elements = {0, 9};
  EXPECT_THAT(OpenTokens({1, 2, 3, 10}).status(),
              IsRefusal("data.tokens: ids.npy: sample 0 holds 10, but the model takes 0 to 9"));
}

TEST_F(SamplesTest, ACheckFindsATokenOfTextBeyondTheFirstSample) {
  AddTokenizer();
  source_.end_token = 0;
  wanted_[0].elements = {0, 2};
  work_ = TextWork::kCheck;
  EXPECT_THAT(OpenText("a.jsonl", "{\"text\": \"aaaaa\"}\n{\"text\": \"<end>\"}").status(),
              IsRefusal("the token 3"));
}

SafetensorsEntry OneNumber(const std::string& dtype, int64_t bits) {
  return {"x", dtype, {1}, LittleEndian({bits}, static_cast<int>(ElementBytes(dtype)))};
}

int64_t BitsOf(double number) { return std::bit_cast<int64_t>(number); }

TEST_F(SamplesTest, AValueIsConvertedOnlyIfTheInputsDtypeHoldsIt) {
  const std::vector<std::tuple<SafetensorsEntry, at::ScalarType, double>> held = {
      {OneNumber("I64", -2147483648), at::kInt, -2147483648.0},
      {OneNumber("U64", 255), at::kByte, 255},
      {OneNumber("F64", BitsOf(1)), at::kBool, 1},
      {OneNumber("BOOL", 1), at::kFloat, 1},
      {OneNumber("F64", BitsOf(0.1)), at::kFloat, 0.1F},
      {OneNumber("F64", BitsOf(-INFINITY)), at::kFloat, -INFINITY}};
  for (const auto& [entry, dtype, value] : held) {
    wanted_ = {{.name = "x", .dtype = dtype, .shape = {{}}}};
    const at::Tensor read = OpenTensors({entry}).value().Read(Integers{0}, 0, 0).value()[0];
    EXPECT_EQ(read.scalar_type(), dtype);
    EXPECT_EQ(read.item<double>(), value);
  }
  const std::vector<std::tuple<SafetensorsEntry, at::ScalarType, std::string>> refused = {
      {OneNumber("I64", 2147483648), at::kInt,
       "holds 2147483648, but the model takes I32, from -2147483648 to 2147483647"},
      {OneNumber("I8", -1), at::kByte, "holds -1, but the model takes U8, from 0 to 255"},
      {OneNumber("U64", -1), at::kLong, "holds 18446744073709551615"},
      {OneNumber("U8", 2), at::kBool, "holds 2, but the model takes BOOL, from 0 to 1"},
      {OneNumber("F64", BitsOf(0.5)), at::kBool, "holds 0.5"},
      {OneNumber("F64", BitsOf(NAN)), at::kBool, "holds nan"},
      {OneNumber("F64", BitsOf(1e300)), at::kFloat, "holds 1e+300, but the model takes F32"},
      {OneNumber("F64", BitsOf(3)), at::kLong, "the dtype F64, but the model takes integers"},
      {OneNumber("U8", 3), at::kFloat, "the dtype U8, but the model takes floats"}};
  for (const auto& [entry, dtype, message] : refused) {
    wanted_ = {{.name = "x", .dtype = dtype, .shape = {{}}}};
    EXPECT_THAT(OpenTensors({entry}).status(), IsRefusal(message));
  }
}

TEST_F(SamplesTest, ANanIsRefusedIfItMustFailTheFirstStepAndElseWarnedOf) {
  wanted_ = {{.name = "x", .dtype = at::kFloat, .shape = {{}}}};
  const SafetensorsEntry x = {"x", "F64", {3}, LittleEndian({BitsOf(INFINITY), 0, BitsOf(NAN)}, 8)};
  for (const FirstStep& step : {FirstStep{{1}, true}, FirstStep{{2}, false}}) {
    step_ = step;
    warnings_.clear();
    EXPECT_EQ(OpenTensors({x}).status(), absl::OkStatus());
    EXPECT_THAT(warnings_, testing::ElementsAre(testing::HasSubstr("x: sample 0 holds inf")));
  }
  step_ = {{1, 2}, true};
  EXPECT_THAT(OpenTensors({x}).status(),
              IsRefusal("x: sample 2 holds nan, but the model takes finite"));
}

TEST(ColumnTest, BeyondTheLimitOnlyTheFirstStepIsVerifiedAndEveryReadIsChecked) {
  const InputFile file = {"ids",
                          std::make_shared<const File>(
                              File::InMemory(LittleEndian({1, 2, 3, 4, 5, 200, 7, 8}, 2)).value())};
  const Column column = {{file, {"I16", {4, 2}}}, LanguageInputs()[0], "ids"};
  std::vector<std::string> warnings;
  EXPECT_EQ(column.Verify({{0, 3}}, warnings, /*limit=*/4), absl::OkStatus());
  EXPECT_THAT(column.Verify({{3, 2}}, warnings, /*limit=*/4), IsRefusal("ids: sample 2 holds 200"));
  EXPECT_THAT(column.ReadRow(2).status(), IsRefusal("ids: sample 2 holds 200"));
  EXPECT_EQ(IntegersOf(column.ReadRow(3).value()), Integers({7, 8}));
}

TEST(ImagesTest, AZipFileWithEntriesOutsideTheClassesIsRefused) {
  const Path path = NewTestPath();
  zip_t* pack = zip_open(path.c_str(), ZIP_CREATE, nullptr);
  for (const char* name : {"cat/deep/1.png", "cat/2.png", "dog/3.png"})
    zip_file_add(pack, name, zip_source_buffer(pack, "x", 1, 0), 0);
  ASSERT_EQ(zip_close(pack), 0);
  Inputs inputs;
  inputs.Add("photos", "", path);
  v1::Data spec;
  spec.set_images("photos");
  EXPECT_THAT(Images::Open(spec, inputs).status(),
              IsRefusal("these are not: dog/3.png, cat/2.png"));
}

TEST(SyntheticTest, ARowDependsOnItsIndexAndTheDatasSeedAlone) {
  const std::vector<Input> wanted = {
      {.name = "input", .dtype = at::kFloat, .shape = {}},
      {.name = "target", .shape = {}, .elements = {0, 2}, .is_label = true}};
  const auto read = [&](uint64_t data_seed, const Integers& rows, uint64_t job_seed) {
    return Samples::Synthetic(9, data_seed, wanted, {{3}, {100}})
        .Read(rows, job_seed, /*position=*/0)
        .value();
  };
  const Batch batch = read(1, {4, 7}, 0);
  EXPECT_TRUE(batch[0][1].equal(read(1, {7}, 5)[0][0]));
  EXPECT_FALSE(batch[0][1].equal(batch[0][0]));
  EXPECT_FALSE(batch[0][1].equal(read(2, {7}, 0)[0][0]));
  EXPECT_EQ(batch[1].min().item<int>(), 0);
  EXPECT_EQ(batch[1].max().item<int>(), 2);
}

}  // namespace
}  // namespace lockstep
