// Lets a refusal list all that is wrong, so that a user can mend it in one go.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {

// The longest list of errors that a worker's check of a job may give. With its context, it still
// fits in the status of a gRPC call.
inline constexpr size_t kMaxRefusalBytes = 4000;

// Collects the independent errors of a user's input, in order and each once.
class Errors {
 public:
  // Takes the error of `status`, or each of its errors if it is the unchanged result of another
  // collector. Returns whether `status` is OK, so that the caller can skip the checks that need it.
  bool Check(const absl::Status& status) {
    if (const auto list = status.GetPayload(kPayload)) {
      const std::string text(*list);
      for (const std::string_view message : absl::StrSplit(text, '\0')) Add(message);
    } else if (!status.ok()) {
      Add(status.message());
    }
    return status.ok();
  }

  // Adds an error whose message consists of `parts`, as BadInput's does.
  template <typename... Parts>
  void Add(const Parts&... parts) {
    if (messages_.size() == kMostKept) return;
    std::string message = absl::StrCat(parts...);
    std::ranges::replace(message, '\0', '?');
    if (!Has(message)) messages_.push_back(std::move(message));
  }

  bool Has(std::string_view message) const { return std::ranges::count(messages_, message) > 0; }
  const std::vector<std::string>& messages() const { return messages_; }

  // Returns OK, or InvalidArgument with the only error, or with a count and a line for each error.
  // The lines end once they fill `most_bytes`, whose default fits in the status of a gRPC call.
  absl::Status status(size_t most_bytes = 1800) const {
    if (messages_.empty()) return absl::OkStatus();
    if (messages_.size() == 1) return BadInput(messages_[0]);
    absl::Status status =
        BadInput(messages_.size() == kMostKept ? "at least " : "", messages_.size(), " errors:\n  ",
                 BoundedList(messages_, "\n  ", most_bytes));
    status.SetPayload(kPayload, absl::Cord(absl::StrJoin(messages_, std::string(1, '\0'))));
    return status;
  }

 private:
  static constexpr size_t kMostKept = 1000;
  // Under this name a status carries its separate messages, with a NUL between each two.
  static constexpr std::string_view kPayload = "lockstep/errors";

  std::vector<std::string> messages_;
};

// Returns the errors of several independent checks as one status.
inline absl::Status AllErrors(std::initializer_list<absl::Status> checks) {
  Errors errors;
  for (const absl::Status& check : checks) errors.Check(check);
  return errors.status();
}

// Returns one status that lists the errors with these messages.
inline absl::Status ErrorsOf(const std::vector<std::string>& messages) {
  Errors errors;
  for (const std::string& message : messages) errors.Add(message);
  return errors.status();
}

}  // namespace lockstep
