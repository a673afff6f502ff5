#include "worker/engine/schedule/schedule.h"

#include <bit>
#include <map>
#include <random>
#include <set>
#include <string>
#include <tuple>

#include "gtest/gtest.h"
#include "worker/engine/schedule/pipeline.h"

namespace lockstep {
namespace {

// A sum that remembers its brackets.
struct Formula {
  Formula& operator+=(const Formula& right) {
    text = "(" + text + "+" + right.text + ")";
    return *this;
  }

  std::string text;
};

std::string TreeByDefinition(int begin, int end) {
  if (end - begin == 1) return std::to_string(begin);
  const int middle =
      begin + static_cast<int>(std::bit_floor(static_cast<unsigned>(end - begin - 1)));
  return "(" + TreeByDefinition(begin, middle) + "+" + TreeByDefinition(middle, end) + ")";
}

TEST(TreeSumTest, AnySplitIntoRangesGivesTheOneTree) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const int tiles = 1 + trial % 50;
    TreeSum<Formula> total(tiles);
    for (int begin = 0; begin < tiles;) {
      const int end = std::uniform_int_distribution(begin + 1, tiles)(random);
      TreeSum<Formula> part(tiles);
      for (int tile = begin; tile < end; ++tile) part.Add(tile, {std::to_string(tile)});
      ASSERT_EQ(part.subtrees().size(), SubtreesOf({begin, end}, tiles).size());
      for (const auto& subtree : part.Take()) total.Add(subtree.tiles, subtree.sum);
      ASSERT_LE(total.subtrees().size(), std::bit_width(static_cast<unsigned>(tiles)));
      begin = end;
    }
    ASSERT_EQ(total.subtrees().size(), 1);
    ASSERT_EQ(total.subtrees()[0].sum.text, TreeByDefinition(0, tiles));
  }
}

struct ScheduleCase {
  Deal deal;
  int units = 0;
  std::vector<Bucket> buckets;
  ScheduleOptions schedule_options;
};

ScheduleCase RandomCase(int seed) {
  std::mt19937 random(seed);
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  ScheduleCase c;
  c.deal = {
      .replicate = draw(1, 4), .shard = draw(1, 4), .sharding = static_cast<Sharding>(draw(0, 2))};
  c.deal.tiles = c.deal.ranks() + draw(0, 12);
  c.units = draw(1, 6);
  std::vector<ParameterUse> uses;
  for (int parameter = 0; parameter < 10; ++parameter) {
    const std::set<int> readers = {draw(0, c.units - 1), parameter % c.units};
    const std::vector<int> units(readers.begin(), readers.end());
    uses.push_back({parameter, draw(1, 3000), {units, units, draw(0, 4) > 0}});
  }
  c.buckets = MakeBuckets(uses, c.deal.ranks(), draw(0, 10000));
  c.schedule_options = {
      .prefetches = draw(0, 1) > 0,
      .couples_tiles = draw(0, 1) > 0,
      .two_hops_within_groups = draw(0, 1) > 0 && c.deal.reduction_group_size() > 1,
      .two_hops_across_groups = draw(0, 1) > 0};
  return c;
}

std::vector<Action> StepOf(const ScheduleCase& c, int rank) {
  return Schedule(c.buckets, Stage({0, c.units}, 0), c.deal, rank, Pass::kForwardAndBackward,
                  c.schedule_options);
}

TEST(DealTest, StacksGetTheTilesOfAllRanksThatDivideTheExperts) {
  for (int seed = 0; seed < 300; ++seed) {
    const int replicate = 1 + seed % 3, expert = 2 + seed / 3 % 3;
    const int shard = expert * (1 + seed / 9 % 2), tiles = replicate * shard + seed / 18;
    const Deal deal{tiles, replicate, shard, Sharding::kGradients, expert};
    for (int rank = 0; rank < deal.ranks(); rank += expert) {
      ASSERT_EQ(deal.ForStacks().Rounds(rank / expert), deal.Rounds(rank)) << seed;
      for (int round = 0; round < deal.Rounds(rank); ++round) {
        std::vector<int> of_members, of_stacks;
        for (int member = rank; member < rank + expert; ++member) {
          if (const std::optional<int> tile = deal.TileOf(member, round))
            of_members.push_back(*tile);
        }
        const TileRange range = deal.ForStacks().TilesIn(rank / expert, round);
        for (int tile = range.begin; tile < range.end; ++tile) of_stacks.push_back(tile);
        EXPECT_EQ(of_stacks, of_members) << seed;
      }
    }
  }
}

TEST(DealTest, EveryTileHasOneRankAndEveryRankATile) {
  for (int seed = 0; seed < 300; ++seed) {
    const Deal deal = RandomCase(seed).deal;
    int dealt = 0;
    for (int rank = 0; rank < deal.ranks(); ++rank) {
      ASSERT_FALSE(deal.TilesOf(rank).empty());
      ASSERT_LE(deal.TilesOf(rank).size(), deal.Rounds(rank));
      for (const int tile : deal.TilesOf(rank)) {
        ASSERT_EQ(deal.RankOf(tile), rank);
        ++dealt;
      }
    }
    ASSERT_EQ(dealt, deal.tiles);
  }
}

TEST(ScheduleTest, AUnitFindsItsParametersAndAtMostTheNextUnitsToo) {
  for (int seed = 0; seed < 300; ++seed) {
    const ScheduleCase c = RandomCase(seed);
    std::set<int> gathered;
    for (const Action& action : StepOf(c, 0)) {
      if (action.kind == Action::kAllGather) {
        ASSERT_TRUE(gathered.insert(action.bucket).second);
      }
      if (action.kind == Action::kFree) {
        ASSERT_EQ(gathered.erase(action.bucket), 1);
      }
      if (action.kind != Action::kForward && action.kind != Action::kBackward) continue;
      for (int bucket = 0; bucket < std::ssize(c.buckets) && c.deal.shard > 1; ++bucket) {
        int distance = c.units;
        for (const int unit : c.buckets[bucket].units)
          distance = std::min(distance, std::abs(unit - action.unit));
        if (distance == 0) {
          ASSERT_TRUE(gathered.contains(bucket)) << seed;
        }
        if (distance > (c.schedule_options.prefetches ? 1 : 0) && c.deal.frees_parameters()) {
          ASSERT_FALSE(gathered.contains(bucket)) << seed;
        }
      }
    }
    if (c.deal.frees_parameters()) {
      ASSERT_TRUE(gathered.empty());
    }
  }
}

TEST(ScheduleTest, EveryUseIsAccumulatedInEveryRoundBeforeTheSumAcrossGroups) {
  for (int seed = 0; seed < 300; ++seed) {
    const ScheduleCase c = RandomCase(seed);
    std::map<std::pair<Action::Kind, int>, int> counts;
    for (const Action& action : StepOf(c, 0)) {
      ++counts[{action.kind, action.bucket}];
      if (action.kind != Action::kReduceAcrossGroups) continue;
      ASSERT_EQ((counts[{Action::kAccumulate, action.bucket}]),
                c.deal.Rounds(0) * c.buckets[action.bucket].units.size());
    }
    for (int bucket = 0; bucket < std::ssize(c.buckets); ++bucket) {
      ASSERT_EQ((counts[{Action::kAllGatherTotal, bucket}]), c.buckets[bucket].trainable ? 1 : 0);
    }
  }
}

// Ranks that start their collectives in one order cannot deadlock.
TEST(ScheduleTest, RanksThatShareAGroupStartItsCollectivesInOneOrder) {
  for (int seed = 0; seed < 300; ++seed) {
    const ScheduleCase c = RandomCase(seed);
    const auto collectives = [&](int rank, const std::set<Action::Kind>& kinds) {
      std::vector<std::tuple<Action::Kind, int, int>> list;
      for (const Action& action : StepOf(c, rank)) {
        if (kinds.contains(action.kind)) list.emplace_back(action.kind, action.unit, action.bucket);
      }
      return list;
    };
    const std::set across = {Action::kReduceAcrossGroups, Action::kAllGatherTotal};
    std::set along_shard = {Action::kAllGather, Action::kReduceAcrossGroups};
    if (c.deal.reduction_group_size() > 1)
      along_shard.insert({Action::kReduceScatter, Action::kSecondHop});
    for (int rank = 1; rank < c.deal.ranks(); ++rank) {
      ASSERT_EQ(collectives(rank, across), collectives(0, across)) << seed;
      ASSERT_EQ(collectives(rank, along_shard),
                collectives(rank - rank % c.deal.shard, along_shard))
          << seed;
    }
  }
}

TEST(PipelineTest, StagesAreBalancedAndBeginOnlyWhereTheyMay) {
  const std::vector<double> costs = {1, 2, 2, 2, 2, 7};
  EXPECT_EQ(BalanceStages(costs, std::vector(6, true), 2), (std::vector{0, 5, 6}));
  EXPECT_EQ(BalanceStages(costs, {true, true, false, true, false, false}, 2),
            (std::vector{0, 3, 6}));
  EXPECT_FALSE(BalanceStages(costs, {true, true, false, false, false, false}, 3));
}

TEST(PipelineTest, NeighboursAgreeOnTheOrderOfTheirExchanges) {
  for (int seed = 0; seed < 300; ++seed) {
    const ScheduleCase c = RandomCase(seed);
    std::vector<int> boundaries = {0};
    for (int unit = 1; unit <= c.units; ++unit) {
      if (unit == c.units || (seed >> unit & 1) != 0) boundaries.push_back(unit);
    }
    for (const Pass pass : {Pass::kForwardOnly, Pass::kForwardAndBackward}) {
      std::vector<std::vector<Action>> lists;
      for (int stage = 0; stage + 1 < std::ssize(boundaries); ++stage)
        lists.push_back(Schedule(c.buckets, {boundaries, stage}, c.deal, seed % c.deal.ranks(),
                                 pass, c.schedule_options));
      ASSERT_TRUE(BubbleFraction(lists, std::vector<double>(c.units, 1))) << seed;
    }
  }
}

TEST(PipelineTest, OneForwardOneBackwardBoundsTheMicroBatchesAndHasTheUsualBubble) {
  for (int stages = 1; stages <= 5; ++stages) {
    for (int tiles = 1; tiles <= 9; ++tiles) {
      std::vector<int> boundaries;
      for (int stage = 0; stage <= stages; ++stage) boundaries.push_back(stage);
      std::vector<std::vector<Action>> lists;
      for (int stage = 0; stage < stages; ++stage) {
        int held = 0;
        for (const Action& action : lists.emplace_back(Schedule(
                 {}, {boundaries, stage}, {.tiles = tiles}, 0, Pass::kForwardAndBackward))) {
          held += action.kind == Action::kForward ? 1 : action.kind == Action::kBackward ? -1 : 0;
          ASSERT_LE(held, stages - stage);
        }
      }
      const std::vector<double> costs(stages, 1);
      ASSERT_NEAR(BubbleFraction(lists, costs).value(), (stages - 1.0) / (tiles + stages - 1),
                  1e-12);
      std::ranges::reverse(lists[0]);
      ASSERT_EQ(BubbleFraction(lists, costs).has_value(), stages == 1);
    }
  }
}

}  // namespace
}  // namespace lockstep
