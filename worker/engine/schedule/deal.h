// Assigns the micro-batches of a step to ranks. In these names, a tile is a micro-batch.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/engine/schedule/tree_sum.h"

namespace lockstep {

// What the mesh's shard axis splits: ZeRO stages 1, 2 and 3. Each includes the ones before it.
enum class Sharding : uint8_t { kOptimizer, kGradients, kParameters };

// Assigns `tiles` micro-batches to `replicate` × `shard` ranks, as cards are dealt to players.
//
// The ranks form reduction groups, whose members add up their gradients after each backward. If
// gradients are sharded, a group is the ranks along the shard axis. Otherwise each rank is a group
// by itself. Each group takes a range of consecutive micro-batches and works through it in rounds,
// with one micro-batch for each member. In the last round some members may have none.
struct Deal {
  int tiles = 1;
  int replicate = 1;
  int shard = 1;
  Sharding sharding = Sharding::kParameters;
  // How many consecutive ranks along `shard` divide the experts. It must divide `shard`, and if it
  // is above 1, gradients must be sharded, so that those ranks go through their rounds together.
  int expert = 1;
  // How many consecutive micro-batches a rank has gradients of in each round; see ForStacks.
  int width = 1;

  int ranks() const { return replicate * shard; }
  int reduction_group_size() const { return sharding == Sharding::kOptimizer ? 1 : shard; }
  int reduction_groups() const { return ranks() / reduction_group_size(); }
  int ReductionGroupOf(int rank) const { return rank / reduction_group_size(); }
  // Whether a unit's parameters exist whole only while it runs.
  bool frees_parameters() const { return shard > 1 && sharding == Sharding::kParameters; }

  TileRange TilesOfReductionGroup(int group) const;
  // The number of rounds that the reduction group of `rank` takes.
  int Rounds(int rank) const;
  // The micro-batch that `rank` computes in a round, or nothing if it has none then.
  std::optional<int> TileOf(int rank, int round) const;
  // The same as a range, which serves any `width`.
  TileRange TilesIn(int rank, int round) const;
  // The deal among the ranks that hold the same experts, for the stacks of those. The ranks that
  // divide the experts count as one, whose rank is theirs divided by `expert`.
  Deal ForStacks() const { return {tiles, replicate, shard / expert, sharding, 1, expert}; }
  // All micro-batches of `rank`, in the order of their rounds.
  std::vector<int> TilesOf(int rank) const;
  int RankOf(int tile) const;

  // Deprecated aliases of four methods above, for programs written against release 0.2.
  int team_size() const { return reduction_group_size(); }
  int teams() const { return reduction_groups(); }
  int TeamOf(int rank) const { return ReductionGroupOf(rank); }
  TileRange TilesOfTeam(int group) const { return TilesOfReductionGroup(group); }
};

// Splits `total` items into `parts` ranges that differ in size by at most one, the larger ones
// first, and returns where range number `index` starts.
int64_t PartStart(int64_t total, int64_t parts, int64_t index);

// Range number `index` of the same split of tiles.
inline TileRange PartOf(int tiles, int parts, int index) {
  return {static_cast<int>(PartStart(tiles, parts, index)),
          static_cast<int>(PartStart(tiles, parts, index + 1))};
}

}  // namespace lockstep
