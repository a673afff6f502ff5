#include "client/export/companions.h"

#include "tests/common/support.h"

namespace lockstep {
namespace {

class CompanionsTest : public testing::Test {
 protected:
  // Overrides every key of `changes`.
  absl::Status Repeat(std::string_view changes) {
    const Json config = Json::parse(changes);
    std::set<std::string> keys;
    for (const auto& [key, value] : config.items()) keys.insert(key);
    return RepeatOverrides(config, keys, files_, warnings_);
  }

  // A file's JSON without white space, and with its keys in order.
  std::string Compact(const std::string& name) { return Json::parse(files_.at(name)).dump(); }

  FolderContent files_ = {{"config.json", R"({"max_position_embeddings": 100})"}};
  std::vector<std::string> warnings_;
};

TEST_F(CompanionsTest, AFileThatRepeatsNothingKeepsItsBytes) {
  files_["generation_config.json"] = R"({ "top_k":5, "eos_token_id": 2 })";
  const FolderContent before = files_;
  EXPECT_EQ(Repeat(R"({"attention_dropout": 0.5, "eos_token_id": 2})"), absl::OkStatus());
  EXPECT_EQ(files_, before);
}

TEST_F(CompanionsTest, ALimitFollowsTheModelsIfItWasEqualOrWouldExceedIt) {
  files_["generation_config.json"] = R"({"max_length": 20})";
  files_["tokenizer_config.json"] = R"({"model_max_length": 100})";
  files_["tokenizer.json"] = R"({"truncation": {"max_length": 80}})";
  EXPECT_EQ(Repeat(R"({"max_position_embeddings": 50})"), absl::OkStatus());
  EXPECT_EQ(Compact("generation_config.json"), R"({"max_length":20})");
  EXPECT_EQ(Compact("tokenizer_config.json"), R"({"model_max_length":50})");
  EXPECT_EQ(Compact("tokenizer.json"), R"({"truncation":{"max_length":50}})");
}

TEST_F(CompanionsTest, TheTokenizerNamesTheFirstEndTokenAndPadsWithTheNewToken) {
  files_["tokenizer.json"] = R"({"padding": {"pad_id": 0, "pad_token": "a"},
                                 "added_tokens": [{"id": 7, "content": "<x>"}]})";
  files_["added_tokens.json"] = R"({"<y>": 8})";
  EXPECT_EQ(Repeat(R"({"eos_token_id": [8, 7], "pad_token_id": 7})"), absl::OkStatus());
  EXPECT_EQ(Compact("tokenizer_config.json"), R"({"eos_token":"<y>","pad_token":"<x>"})");
  EXPECT_THAT(Compact("tokenizer.json"), HasSubstr(R"({"pad_id":7,"pad_token":"<x>"})"));
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(CompanionsTest, AnOrdinaryTokenAndAnUnknownOneAreWarnedOf) {
  files_["vocab.json"] = R"({"a": 0})";
  EXPECT_EQ(Repeat(R"({"bos_token_id": 0, "eos_token_id": 9})"), absl::OkStatus());
  EXPECT_EQ(Compact("tokenizer_config.json"), R"({"bos_token":"a"})");
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("bos_token_id is 0, an ordinary token"),
                                     HasSubstr("keeps its eos_token")));
}

TEST_F(CompanionsTest, ADamagedFileIsNamedAndLeftAsItIs) {
  files_["generation_config.json"] = "{";
  EXPECT_THAT(Repeat(R"({"eos_token_id": 2})"), IsRefused("generation_config.json: not valid"));
  EXPECT_EQ(files_["generation_config.json"], "{");
}

}  // namespace
}  // namespace lockstep
