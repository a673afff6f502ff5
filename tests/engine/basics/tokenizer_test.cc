// The expected ids are worked out from the vocabulary and the merges below.
#include "worker/engine/text/tokenizer.h"

#include <string>
#include <string_view>

#include "gtest/gtest.h"
#include "tests/engine/basics/test_files.h"

namespace lockstep {
namespace {

// Ġ is a space and Ċ a line feed. Ã© are the two bytes of é, and Ìģ those of a combining acute.
constexpr char kSmallTokenizer[] = R"({
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "model": {
    "type": "BPE",
    "vocab": {
      "a": 0, "b": 1, "c": 2, "Ġ": 3, "Ċ": 4, "1": 5, "2": 6, "'": 7, "s": 8, "e": 9,
      "Ã": 10, "©": 11, "Ì": 12, "ģ": 13, "bc": 14, "ab": 15, "aa": 16, "Ġab": 17, "12": 18,
      "Ã©": 19, "ĠĠ": 20, "aĠ": 21, "'s": 22, "cab": 23, "<unk>": 24
    },
    "merges": ["b c", "a b", "a a", "Ġ ab", "1 2", "Ã ©", "Ġ Ġ", "a Ġ", "' s"]
  }
})";

// `changes` is a JSON merge patch to the small tokenizer.
absl::StatusOr<Tokenizer> ReadTokenizer(std::string_view changes) {
  Json file = Json::parse(kSmallTokenizer);
  file.merge_patch(Json::parse(changes));
  return Tokenizer::Read(file);
}

TokenIds IdsOf(std::string_view text, std::string_view changes = "{}") {
  TokenIds ids;
  EXPECT_EQ(ReadTokenizer(changes).value().Encode(text, /*ends_document=*/true, ids),
            absl::OkStatus());
  return ids;
}

// The changes that make `step` the only one that splits words.
std::string SplittingBy(std::string_view step) {
  return absl::StrCat(
      R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [)", step,
      R"(, {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]}})");
}

TEST(TokenizerTest, TheEarliestMergeGoesFirstAndThenTheLeftmost) {
  EXPECT_EQ(IdsOf("ab"), TokenIds({15}));
  EXPECT_EQ(IdsOf("abc"), TokenIds({0, 14}));
  EXPECT_EQ(IdsOf("aab"), TokenIds({0, 15}));
  EXPECT_EQ(IdsOf("aaaaa"), TokenIds({16, 16, 0}));
  EXPECT_EQ(IdsOf(" ab ab"), TokenIds({17, 17}));
  EXPECT_EQ(IdsOf(""), TokenIds({}));
}

TEST(TokenizerTest, MergesMayBeWrittenAsPairs) {
  EXPECT_EQ(IdsOf("abc", R"({"model": {"merges": [["a", "b"], ["b", "c"]]}})"), TokenIds({15, 2}));
}

TEST(TokenizerTest, IgnoreMergesTakesAWordOfTheVocabularyWhole) {
  EXPECT_EQ(IdsOf("cab"), TokenIds({2, 15}));
  EXPECT_EQ(IdsOf("cab cab", R"({"model": {"ignore_merges": true}})"), TokenIds({23, 3, 2, 15}));
}

TEST(TokenizerTest, AByteWithoutATokenIsDroppedOrUnknown) {
  EXPECT_EQ(IdsOf("azb"), TokenIds({15}));
  EXPECT_EQ(IdsOf("azzb", R"({"model": {"unk_token": "<unk>"}})"), TokenIds({0, 24, 24, 1}));
}

TEST(TokenizerTest, ByteLevelSplitsWordsAsGpt2DoesUnlessToldNotTo) {
  EXPECT_EQ(IdsOf("a b"), TokenIds({0, 3, 1}));
  EXPECT_EQ(IdsOf("a b", R"({"pre_tokenizer": {"use_regex": false}})"), TokenIds({21, 1}));
  // The last of several spaces belongs to the next word.
  EXPECT_EQ(IdsOf("a  b"), TokenIds({0, 3, 3, 1}));
  EXPECT_EQ(IdsOf("a   b\n"), TokenIds({0, 20, 3, 1, 4}));
  EXPECT_EQ(IdsOf("a's"), TokenIds({0, 22}));
  EXPECT_EQ(IdsOf("''s"), TokenIds({7, 7, 8}));
}

TEST(TokenizerTest, DigitsAreSplitOffTogetherOrOneByOne) {
  EXPECT_EQ(IdsOf("a 12", SplittingBy(R"({"type": "Digits", "individual_digits": false})")),
            TokenIds({21, 18}));
  EXPECT_EQ(IdsOf("a 12", SplittingBy(R"({"type": "Digits", "individual_digits": true})")),
            TokenIds({21, 5, 6}));
}

TEST(TokenizerTest, ASplitKeepsOrDropsTheTextBetweenItsMatches) {
  EXPECT_EQ(IdsOf("abbc", SplittingBy(R"({"type": "Split", "pattern": {"Regex": "b+"},
                                          "behavior": "Isolated", "invert": false})")),
            TokenIds({0, 1, 1, 2}));
  EXPECT_EQ(IdsOf("abbc", SplittingBy(R"({"type": "Split", "pattern": {"Regex": "b+"},
                                          "behavior": "Removed", "invert": true})")),
            TokenIds({1, 1}));
}

TEST(TokenizerTest, ASplitTakesAStringLiterally) {
  EXPECT_EQ(IdsOf("ab.c", SplittingBy(R"({"type": "Split", "pattern": {"String": "."},
                                          "behavior": "Isolated", "invert": false})")),
            TokenIds({15, 2}));
}

TEST(TokenizerTest, WhiteSpaceIsUnicodesWhichLeavesOutTheMongolianVowelSeparator) {
  // Neither character has tokens, so only a split at it keeps the a and the b from merging.
  EXPECT_EQ(IdsOf("a\u2003b a\u180eb", SplittingBy(R"({"type": "Split", "pattern": {"Regex": "\\s"},
                                                     "behavior": "Isolated", "invert": false})")),
            TokenIds({0, 1, 3, 15}));
}

TEST(TokenizerTest, NfcComposesAnAccentWithItsLetter) {
  EXPECT_EQ(IdsOf("\u00e9e\u0301"), TokenIds({19, 9, 12, 13}));
  EXPECT_EQ(IdsOf("\u00e9e\u0301", R"({"normalizer": {"type": "NFC"}})"), TokenIds({19, 19}));
  EXPECT_EQ(
      IdsOf("e\u0301", R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]}})"),
      TokenIds({19}));
}

TEST(TokenizerTest, AnAddedTokenIsFoundWithinWordsAndTheLongestWins) {
  EXPECT_EQ(IdsOf("a[s]b[s]abs", R"({"added_tokens": [{"id": 25, "content": "[s]"},
                                                     {"id": 26, "content": "[s]a"}]})"),
            TokenIds({0, 25, 1, 26, 1, 8}));
}

TEST(TokenizerTest, AnAddedTokenMayTakeTheSpacesBesideIt) {
  EXPECT_EQ(IdsOf("a  <s> b", R"({"added_tokens": [{"id": 25, "content": "<s>"}]})"),
            TokenIds({0, 20, 25, 3, 1}));
  EXPECT_EQ(
      IdsOf("a  <s> b", R"({"added_tokens": [{"id": 25, "content": "<s>", "lstrip": true}]})"),
      TokenIds({0, 25, 3, 1}));
  EXPECT_EQ(
      IdsOf("a  <s> b", R"({"added_tokens": [{"id": 25, "content": "<s>", "rstrip": true}]})"),
      TokenIds({0, 20, 25, 1}));
}

TEST(TokenizerTest, ASingleWordTokenIsNotFoundWithinAWord) {
  EXPECT_EQ(IdsOf("ca cab bca",
                  R"({"added_tokens": [{"id": 25, "content": "ca", "single_word": true}]})"),
            TokenIds({25, 3, 2, 15, 3, 14, 0}));
}

constexpr char kWithTemplate[] = R"({
  "normalizer": {"type": "NFC"},
  "added_tokens": [{"id": 25, "content": "<s>"}, {"id": 26, "content": "</s>"}],
  "post_processor": {"type": "Sequence", "processors": [
    {"type": "ByteLevel"},
    {"type": "TemplateProcessing",
     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}},
                {"SpecialToken": {"id": "</s>"}}],
     "special_tokens": {"<s>": {"ids": [25]}, "</s>": {"ids": [26]}}}]}
})";

TEST(TokenizerTest, ATemplateSurroundsEachDocumentOnce) {
  EXPECT_EQ(IdsOf("ab", kWithTemplate), TokenIds({25, 15, 26}));
  EXPECT_EQ(IdsOf("", kWithTemplate), TokenIds({25, 26}));

  Tokenizer tokenizer = ReadTokenizer(kWithTemplate).value();
  TokenIds ids;
  ASSERT_TRUE(tokenizer.Encode("a", /*ends_document=*/false, ids).ok());
  ASSERT_TRUE(tokenizer.Encode("b", /*ends_document=*/true, ids).ok());
  ASSERT_TRUE(tokenizer.Encode("c", /*ends_document=*/true, ids).ok());
  EXPECT_EQ(ids, TokenIds({25, 15, 26, 25, 2, 26}));
}

TEST(TokenizerTest, TheIdsDoNotDependOnWherePassagesEnd) {
  std::string text;
  TokenIds wanted = {25};
  for (int i = 0; i < 200; ++i) {
    text += "e\u0301 ab   b's 12\n";
    wanted.insert(wanted.end(), {19, 17, 20, 3, 1, 22, 3, 18, 4});
    // The second half has no added token, which would settle the text before it.
    if (i >= 100) continue;
    text += "</s>";
    wanted.push_back(26);
  }
  text += "a" + std::string(3001, ' ') + "b";
  wanted.push_back(0);
  wanted.insert(wanted.end(), 1500, 20);
  wanted.insert(wanted.end(), {3, 1, 26});

  for (const size_t passage_bytes : {13, 101, 1024, 1500, 100'000}) {
    Tokenizer tokenizer = ReadTokenizer(kWithTemplate).value();
    TokenIds ids;
    for (std::string_view rest = text; !rest.empty();) {
      size_t size = std::min(passage_bytes, rest.size());
      while (size < rest.size() && (rest[size] & 0xC0) == 0x80) ++size;
      ASSERT_TRUE(tokenizer.Encode(rest.substr(0, size), size == rest.size(), ids).ok());
      rest.remove_prefix(size);
    }
    EXPECT_EQ(ids, wanted) << passage_bytes;
  }
}

TEST(TokenizerTest, AWordThatNeverEndsIsRefusedBeforeItFillsTheMemory) {
  Tokenizer tokenizer = ReadTokenizer("{}").value();
  TokenIds ids;
  ASSERT_TRUE(tokenizer.Encode(std::string(5 << 20, 'a'), /*ends_document=*/false, ids).ok());
  EXPECT_THAT(tokenizer.Encode("a", /*ends_document=*/false, ids), IsRefusal("longer than 4 MiB"));
}

TEST(TokenizerTest, WhatIsNotImplementedIsRefusedByNameWithAdvice) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"fuse_unk": true}})", "fuse_unk"},
      {R"({"model": {"continuing_subword_prefix": "##"}})", "continuing_subword_prefix"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"merges": ["c c"]}})", "outside its vocabulary"},
      {R"({"model": {"unk_token": "?"}})", "unk_token"},
      {R"({"normalizer": {"type": "Lowercase"}})", "Lowercase"},
      {R"({"model": {"dropout": 0.1, "fuse_unk": true}, "normalizer": {"type": "NFD"}})",
       R"(dropout and fuse_unk, its normalizer is "NFD")"},
      {R"({"post_processor": {"type": "TemplateProcessing", "single": []}})", "the text 0 times"},
      {R"({"pre_tokenizer": null})", "no ByteLevel step"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"pre_tokenizer": {"add_prefix_space": true}})", "add_prefix_space"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"},
      {SplittingBy(R"({"type": "ByteLevel", "add_prefix_space": false})"), "after ByteLevel"},
      {SplittingBy(R"({"type": "Split", "behavior": "MergedWithNext"})"), "MergedWithNext"},
      {SplittingBy(R"({"type": "Split", "behavior": "Removed"})"), "Removed"},
      {SplittingBy(R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "[a"}})"),
       "the pattern [a is not valid"}};
  for (const auto& [changes, named] : cases) {
    const absl::Status status = ReadTokenizer(changes).status();
    EXPECT_THAT(status, IsRefusal(named));
    EXPECT_THAT(status, IsRefusal("give the file as `dataset`"));
  }
}

TEST(TokenizerTest, AMalformedFileIsRefused) {
  for (const char* changes : {R"({"model": null})", R"({"model": {"vocab": {"a": "zero"}}})",
                              R"({"added_tokens": [{"id": 25}]})"})
    EXPECT_THAT(ReadTokenizer(changes).status(), IsRefusal("it is damaged")) << changes;
}

}  // namespace
}  // namespace lockstep
