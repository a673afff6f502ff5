#include "coordinator/cluster/placement.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

WorkerView Worker(int slots, std::vector<int> free, const std::string& numerics = "a",
                  v1::Device device = v1::CPU) {
  WorkerView view = {{}, std::move(free)};
  view.worker.set_slots(slots);
  view.worker.set_numerics(numerics);
  view.worker.set_device(device);
  view.worker.set_address("10.0.0.1");
  return view;
}

Placement PlaceRanks(int ranks, const std::vector<WorkerView>& workers,
                     const std::string& numerics = "") {
  return Place({.ranks = ranks, .largest_ranks = ranks, .numerics = numerics}, workers);
}

std::vector<size_t> WorkersOf(const Placement& placement) {
  std::vector<size_t> workers;
  workers.reserve(placement.slots.size());
  for (const Placement::Slot& slot : placement.slots) workers.push_back(slot.worker);
  return workers;
}

TEST(PlacementTest, GivesAllSlotsOrNone) {
  const Placement placement = PlaceRanks(3, {Worker(2, {1}), Worker(2, {0})});
  EXPECT_TRUE(placement.slots.empty());
  EXPECT_THAT(placement.reason, HasSubstr("needs 3 CPU slots; free now: 2"));
}

TEST(PlacementTest, KeepsARunOnAsFewWorkersAsItCan) {
  const std::vector workers = {Worker(4, {0, 1, 2}), Worker(4, {3}), Worker(4, {2, 3})};
  EXPECT_THAT(WorkersOf(PlaceRanks(2, workers)), ElementsAre(2, 2));
  EXPECT_THAT(WorkersOf(PlaceRanks(5, workers)), ElementsAre(0, 0, 0, 2, 2));
}

TEST(PlacementTest, KeepsEachTensorGroupOnOneWorker) {
  const Demand pairs = {.ranks = 4, .largest_ranks = 4, .block = 2};
  EXPECT_THAT(WorkersOf(Place(pairs, {{Worker(3, {0, 1, 2}), Worker(3, {0, 1, 2})}})),
              ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(Place(pairs, {{Worker(3, {0, 1, 2}), Worker(3, {0})}}).reason,
              HasSubstr("2 to a worker for its tensor axis; free now: 2"));
  // These workers could never hold two pairs, so the run does not wait.
  const Placement split = Place(pairs, {{Worker(3, {0, 1, 2}), Worker(1, {0})}});
  EXPECT_THAT(WorkersOf(split), ElementsAre(0, 0, 0, 1));
  EXPECT_TRUE(split.splits_blocks);
}

TEST(PlacementTest, APortableRunSpansProcessorsButNotVersions) {
  std::vector workers = {Worker(1, {0}, "old"), Worker(1, {0}, "amd"), Worker(1, {0}, "newer"),
                         Worker(1, {0}, "intel")};
  Demand demand = {.ranks = 2, .largest_ranks = 2, .is_portable = true, .needs_portable = true};
  EXPECT_THAT(Place(demand, workers).reason, HasSubstr("no worker has portable arithmetic"));
  for (const size_t index : {1, 3}) workers[index].worker.set_portable_numerics("7");
  workers[2].worker.set_portable_numerics("8");
  EXPECT_THAT(WorkersOf(Place(demand, workers)), ElementsAre(1, 3));
  demand.portable_numerics = "9";
  EXPECT_THAT(Place(demand, workers).reason, HasSubstr("the job's numerics (9)"));
}

TEST(PlacementTest, UsesOnlyWorkersWithTheDataRoots) {
  std::vector workers = {Worker(1, {0}), Worker(2, {0, 1})};
  const Demand demand = {.data_roots = {"corpus"}};
  EXPECT_THAT(Place(demand, workers).reason, HasSubstr("with the data root corpus have 0"));
  workers[1].worker.add_data_roots("corpus");
  EXPECT_THAT(WorkersOf(Place(demand, workers)), ElementsAre(1));
}

TEST(PlacementTest, NeverMixesNumerics) {
  const std::vector workers = {Worker(1, {0}, "a"), Worker(1, {0}, "b")};
  EXPECT_THAT(PlaceRanks(2, workers).reason, HasSubstr("numerics differ"));
  EXPECT_THAT(WorkersOf(PlaceRanks(1, workers, "b")), ElementsAre(1));
  EXPECT_THAT(PlaceRanks(1, workers, "c").reason, HasSubstr("--allow-other-numerics"));
}

TEST(PlacementTest, WaitsForABusyGpuRatherThanTakeTheCpu) {
  EXPECT_THAT(PlaceRanks(1, {Worker(1, {0}), Worker(1, {}, "g", v1::CUDA)}).reason,
              HasSubstr("CUDA"));
}

}  // namespace
}  // namespace lockstep
