#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/store/database.h"

namespace lockstep {

// Changes to the database that are prepared with no lock held, and then made in order in several
// short transactions. Each must be safe to repeat, as a crash may keep only the first ones.
class RowWrites {
 public:
  using Write = std::function<absl::Status(Database&)>;

  // `bytes` is about how much the change writes.
  void Add(size_t bytes, Write write) {
    constexpr size_t kRowBytes = 1 << 10;
    constexpr size_t kTransactionBytes = 256 << 10;
    if (transactions_.empty() || filled_ >= kTransactionBytes) {
      transactions_.emplace_back();
      filled_ = 0;
    }
    transactions_.back().push_back(std::move(write));
    filled_ += kRowBytes + bytes;
  }

  const std::vector<std::vector<Write>>& transactions() const { return transactions_; }

 private:
  std::vector<std::vector<Write>> transactions_;
  size_t filled_ = 0;
};

}  // namespace lockstep
