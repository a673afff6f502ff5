#include "worker/engine/data/packing.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace lockstep {

void Packing::AddWindow(std::span<const int64_t> lengths, int64_t capacity) {
  std::vector<uint32_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](uint32_t sample) { return lengths[sample]; });

  std::vector<std::vector<uint32_t>> rows;
  // The room that is left in each row, with the row's number.
  std::set<std::pair<int64_t, size_t>> rooms;
  const auto first = static_cast<uint32_t>(samples_.size());
  for (const uint32_t sample : order) {
    const auto best = rooms.lower_bound({lengths[sample], 0});
    const auto [room, row] =
        best == rooms.end() ? std::pair(capacity, rows.size()) : rooms.extract(best).value();
    rows.resize(std::max(rows.size(), row + 1));
    rows[row].push_back(first + sample);
    if (room > lengths[sample]) rooms.emplace(room - lengths[sample], row);
  }

  for (std::vector<uint32_t>& row : rows) std::ranges::sort(row);
  std::ranges::sort(rows);
  for (const std::vector<uint32_t>& row : rows) {
    samples_.insert(samples_.end(), row.begin(), row.end());
    starts_.push_back(static_cast<uint32_t>(samples_.size()));
  }
}

}  // namespace lockstep
