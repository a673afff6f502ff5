#include "worker/engine/schedule/deal.h"

#include <algorithm>

namespace lockstep {

int64_t PartStart(int64_t total, int64_t parts, int64_t index) {
  return index * (total / parts) + std::min(index, total % parts);
}

TileRange Deal::TilesOfReductionGroup(int group) const {
  return PartOf(tiles, reduction_groups(), group);
}

int Deal::Rounds(int rank) const {
  const int of_round = reduction_group_size() * width;
  return (TilesOfReductionGroup(ReductionGroupOf(rank)).size() + of_round - 1) / of_round;
}

TileRange Deal::TilesIn(int rank, int round) const {
  const TileRange range = TilesOfReductionGroup(ReductionGroupOf(rank));
  const int first =
      range.begin + (round * reduction_group_size() + rank % reduction_group_size()) * width;
  return first < range.end ? TileRange{first, std::min(first + width, range.end)} : TileRange();
}

std::optional<int> Deal::TileOf(int rank, int round) const {
  const TileRange own = TilesIn(rank, round);
  return own.size() > 0 ? std::optional(own.begin) : std::nullopt;
}

std::vector<int> Deal::TilesOf(int rank) const {
  std::vector<int> own;
  while (const std::optional<int> tile = TileOf(rank, static_cast<int>(own.size()))) {
    own.push_back(*tile);
  }
  return own;
}

int Deal::RankOf(int tile) const {
  int group = 0;
  while (TilesOfReductionGroup(group).end <= tile) ++group;
  return group * reduction_group_size() +
         (tile - TilesOfReductionGroup(group).begin) % reduction_group_size();
}

}  // namespace lockstep
