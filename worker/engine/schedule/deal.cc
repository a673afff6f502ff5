#include "worker/engine/schedule/deal.h"

#include <algorithm>

namespace lockstep {

int64_t PartStart(int64_t total, int64_t parts, int64_t index) {
  return index * (total / parts) + std::min(index, total % parts);
}

TileRange Deal::TilesOfTeam(int team) const { return PartOf(tiles, teams(), team); }

int Deal::Rounds(int rank) const {
  return (TilesOfTeam(TeamOf(rank)).size() + team_size() - 1) / team_size();
}

std::optional<int> Deal::TileOf(int rank, int round) const {
  const TileRange range = TilesOfTeam(TeamOf(rank));
  const int tile = range.begin + round * team_size() + rank % team_size();
  return tile < range.end ? std::optional(tile) : std::nullopt;
}

std::vector<int> Deal::TilesOf(int rank) const {
  std::vector<int> own;
  while (const std::optional<int> tile = TileOf(rank, static_cast<int>(own.size()))) {
    own.push_back(*tile);
  }
  return own;
}

int Deal::RankOf(int tile) const {
  int team = 0;
  while (TilesOfTeam(team).end <= tile) ++team;
  return team * team_size() + (tile - TilesOfTeam(team).begin) % team_size();
}

}  // namespace lockstep
