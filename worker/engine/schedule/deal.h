// Which rank computes which data tile.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/engine/schedule/tree_sum.h"

namespace lockstep {

// What the shard axis splits; each level includes those before it.
enum class Sharding : uint8_t { kOptimizer, kGradients, kParameters };

// Ranks form teams, and each team takes consecutive tiles. A team is the ranks along the shard axis
// if that splits gradients, and else one rank. Its members take its tiles in turn, a round at a
// time; in the last round some may have none.
struct Deal {
  int tiles = 1;
  int replicate = 1;
  int shard = 1;
  Sharding sharding = Sharding::kParameters;

  int ranks() const { return replicate * shard; }
  int team_size() const { return sharding == Sharding::kOptimizer ? 1 : shard; }
  int teams() const { return ranks() / team_size(); }
  int TeamOf(int rank) const { return rank / team_size(); }
  // Whether a unit's parameters exist whole only while it runs.
  bool frees_parameters() const { return shard > 1 && sharding == Sharding::kParameters; }

  TileRange TilesOfTeam(int team) const;
  int Rounds(int rank) const;
  std::optional<int> TileOf(int rank, int round) const;
  std::vector<int> TilesOf(int rank) const;
  int RankOf(int tile) const;
};

// Where part `index` of `parts` starts, when they differ in size by at most one, the larger first.
int64_t PartStart(int64_t total, int64_t parts, int64_t index);

inline TileRange PartOf(int tiles, int parts, int index) {
  return {static_cast<int>(PartStart(tiles, parts, index)),
          static_cast<int>(PartStart(tiles, parts, index + 1))};
}

}  // namespace lockstep
