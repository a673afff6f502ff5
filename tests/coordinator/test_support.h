// What the coordinator's tests share.
#pragma once

#include <stdexcept>
#include <string>

#include "absl/log/globals.h"
#include "coordinator/store/schema.h"
#include "coordinator/store/stores.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"

#define ASSERT_OK(expression) ASSERT_EQ((expression), absl::OkStatus())

namespace lockstep {

// Parses a message in the text format of Protocol Buffers.
template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message))
    throw std::invalid_argument("cannot parse " + text);
  return message;
}

// A test with the real stores on an empty database in memory.
class TestWithStores : public testing::Test {
 protected:
  TestWithStores() {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    EXPECT_EQ(Migrate(database_), absl::OkStatus());
  }

  // Stores a job with the given fields, and with two runs named "a" and "b".
  ActiveJob Insert(const std::string& fields, const std::string& request_key = "") {
    ActiveJob active = {Parse<v1::Job>(fields + " runs { name: 'a' } runs { name: 'b' }")};
    EXPECT_EQ(stores_.jobs().Insert(active, request_key), absl::OkStatus());
    return active;
  }

  void SetWritable(bool is_writable) {
    ASSERT_OK(database_.Script(is_writable ? "PRAGMA query_only = 0" : "PRAGMA query_only = 1"));
  }

  Database database_ = Database::Open(":memory:").value();
  Stores stores_{database_};
};

}  // namespace lockstep
