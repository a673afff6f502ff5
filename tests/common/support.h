// What the tests of common/ and of the client share.
#pragma once

#include <fstream>
#include <set>
#include <string>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"

namespace lockstep {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

// Matches a status that has `code`, and `words` in its message.
inline testing::Matcher<absl::Status> FailsWith(absl::StatusCode code, const std::string& words) {
  return testing::AllOf(testing::Property(&absl::Status::code, code),
                        testing::Property(&absl::Status::message, HasSubstr(words)));
}

inline testing::Matcher<absl::Status> IsRefused(const std::string& words) {
  return FailsWith(absl::StatusCode::kInvalidArgument, words);
}

// Parses the text format of Protocol Buffers.
template <typename Message>
Message Proto(const std::string& text) {
  Message message;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// A message in that format, with its fields and keys in a fixed order, so that it can be compared.
inline std::string ProtoText(const google::protobuf::Message& message) {
  std::string text;
  CHECK(google::protobuf::TextFormat::PrintToString(message, &text));
  return text;
}

// Gives each test an empty folder.
class FolderTest : public testing::Test {
 protected:
  FolderTest() { std::filesystem::create_directories(folder_); }
  ~FolderTest() override { std::filesystem::remove_all(folder_); }

  // Writes a file below the folder, and returns its path.
  Path Put(const Path& name, const std::string& content = "") const {
    std::filesystem::create_directories((folder_ / name).parent_path());
    std::ofstream(folder_ / name, std::ios::binary) << content;
    return folder_ / name;
  }

  // The names of the folder's entries, hidden ones included.
  std::set<std::string> Entries() const {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(folder_))
      names.insert(entry.path().filename());
    return names;
  }

  const Path folder_ = std::filesystem::canonical(testing::TempDir()) / RandomHex();
};

}  // namespace lockstep
