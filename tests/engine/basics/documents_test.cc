#include "worker/engine/text/documents.h"

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/engine/basics/test_files.h"

namespace lockstep {
namespace {

using Documents = std::vector<std::string>;

// File::StreamAll reads this many bytes at a time.
constexpr size_t kReadBytes = 1 << 20;

// With a `field`, the content is read as JSON Lines.
absl::StatusOr<Documents> DocumentsOf(std::string_view content, const std::string& field = "") {
  const File file = File::InMemory(content).value();
  Documents documents;
  std::string document;
  const auto take = [&](std::string_view passage, bool ends_document) {
    // No passage may begin with the continuation of a character.
    EXPECT_TRUE(passage.empty() || (passage[0] & 0xC0) != 0x80);
    document += passage;
    if (ends_document) documents.push_back(std::exchange(document, {}));
    return absl::OkStatus();
  };
  const absl::Status status =
      field.empty() ? ReadPlainText(file, take) : ReadJsonLines(file, field, take);
  if (!status.ok()) return status;
  return documents;
}

TEST(PlainTextTest, EveryKindOfLineEndBecomesALineFeed) {
  EXPECT_EQ(DocumentsOf("a\r\nb\rc\n\r\r\nd\r").value(), Documents{"a\nb\nc\n\n\nd\n"});
  EXPECT_EQ(DocumentsOf("").value(), Documents{""});
}

TEST(PlainTextTest, AByteOrderMarkIsDroppedOnlyAtTheStart) {
  EXPECT_EQ(DocumentsOf("\ufeffx\ufeff").value(), Documents{"x\ufeff"});
}

TEST(PlainTextTest, NothingChangesWhereOneReadEnds) {
  for (size_t before = 0; before <= 9; ++before) {
    const std::string head(kReadBytes - before, 'x');
    // Comparing with EXPECT_EQ would print megabytes.
    EXPECT_TRUE(DocumentsOf(head + "\ufeff\r\n🎉").value() == Documents{head + "\ufeff\n🎉"})
        << before;
  }
}

TEST(PlainTextTest, TextThatIsNotUtf8IsRefusedWithItsLine) {
  const std::vector<std::pair<std::string, int>> cases = {
      {"one\ntwo\ncaf\xE9 au lait\n", 3},  // Latin-1.
      {std::string("a\0\n\0", 4), 1},      // UTF-16.
      {"one\n\xF0\x9F\x8E", 2},            // A character that is cut short.
      {"\xED\xA0\x80 is a surrogate", 1},  // Only UTF-16 has those.
      {std::string(kReadBytes + 5, '\n') + "\xFF", kReadBytes + 6}};
  for (const auto& [content, line] : cases) {
    EXPECT_THAT(DocumentsOf(content).status(),
                IsRefusal(absl::StrCat("line ", line, ": this is not UTF-8")));
  }
}

TEST(PlainTextTest, TheLineOfAnErrorCountsEveryKindOfLineEnd) {
  for (const char* end : {"\n", "\r\n", "\r"}) {
    EXPECT_THAT(DocumentsOf(absl::StrCat("one", end, "two", end, "\xFF three")).status(),
                IsRefusal("line 3:"));
  }
}

TEST(JsonLinesTest, EachLineThatIsNotBlankIsADocument) {
  const std::string content =
      "\ufeff"
      R"({"id": 1, "body": "one\r\n"})"
      "\r\n \t\r\n"
      R"({"body": ""})"
      "\n"
      R"({"text": "other", "body": "\ud83c\udf89"})";
  const Documents wanted = {"one\r\n", "", "🎉"};
  EXPECT_EQ(DocumentsOf(content, "body").value(), wanted);
  EXPECT_EQ(DocumentsOf(content + "\n", "body").value(), wanted);
}

TEST(JsonLinesTest, ALineMayBeLongerThanARead) {
  const std::string text(kReadBytes + 9, 'x');
  EXPECT_TRUE(DocumentsOf(R"({"text": ")" + text + "\"}\n" + R"({"text": "y"})", "text").value() ==
              Documents({text, "y"}));
}

TEST(JsonLinesTest, AWrongLineIsRefusedWithItsNumber) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"text": "cut)", "line 3: not valid JSON"},
      {R"({"body": "words"})", R"(line 3: it has no string under the key "text")"},
      {R"({"text": 7})", R"(line 3: it has no string under the key "text")"},
      {R"({"messages": []})", "line 3: it holds a chat"}};
  for (const auto& [line, message] : cases)
    EXPECT_THAT(DocumentsOf("{\"text\": \"a\"}\n\n" + line, "text").status(), IsRefusal(message));
}

TEST(JsonLinesTest, ARefusalListsTheWrongLinesWithTheirKeys) {
  std::string text = "{\"txt\": \"a\"}\n{\"text\": \"b\"}\n{\"text\": 7}\n";
  EXPECT_THAT(DocumentsOf(text, "text").status(), IsRefusal(R"(only "txt" (string))"));
  EXPECT_THAT(DocumentsOf(text, "text").status(), IsRefusal(R"(only "text" (number))"));
  for (int line = 0; line < 100; ++line) text += "{}\n";
  EXPECT_THAT(DocumentsOf(text, "text").status(), IsRefusal("after line 11 were not read"));
}

}  // namespace
}  // namespace lockstep
