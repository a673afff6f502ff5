// What the coordinator's tests share.
#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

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
    EXPECT_EQ(MakeFolder(state_), absl::OkStatus());
  }

  ~TestWithStores() override { Remove(state_); }
  // Stores a job with the given fields, and with two runs named "a" and "b".
  ActiveJob Insert(const std::string& fields, const std::string& request_key = "") {
    ActiveJob active = {Parse<v1::Job>(fields + " runs { name: 'a' } runs { name: 'b' }")};
    std::vector<std::string> inputs;
    for (const v1::InputFile& input : active.job.inputs()) inputs.push_back(input.digest());
    EXPECT_EQ(stores_.jobs().Insert(active, request_key, inputs), absl::OkStatus());
    return active;
  }

  // Stores a report as the next of the attempt that Rewind last began for the run.
  absl::Status AddReport(const ActiveJob& active, int run, const v1::Report& report) {
    return stores_.AddReport({active.job, run, attempts_[run], "lease", ++reports_}, report);
  }

  absl::Status Rewind(ActiveJob& active, int run, int step) {
    return stores_.RewindRun(active, run, attempts_[run] = RandomHex(), step);
  }

  // Deletes a job with all its rows, and returns the files that it named.
  UnusedFiles Delete(const std::string& id) {
    EXPECT_EQ(stores_.jobs().MarkDeleted(id), absl::OkStatus());
    UnusedFiles all;
    while (const std::optional<UnusedFiles> some = stores_.PurgeSome().value()) {
      std::ranges::copy(some->input_names, std::back_inserter(all.input_names));
      std::ranges::copy(some->sealed_folders, std::back_inserter(all.sealed_folders));
    }
    return all;
  }
  void SetWritable(bool is_writable) {
    ASSERT_OK(database_.Script(is_writable ? "PRAGMA query_only = 0" : "PRAGMA query_only = 1"));
  }

  Database database_ = Database::Open(":memory:").value();
  const Path state_ = Path(testing::TempDir()) / RandomHex();
  Stores stores_{database_, DiskReserve(), state_ / "steps"};

 private:
  std::map<int, std::string> attempts_;
  int64_t reports_ = 0;
};

}  // namespace lockstep
