// The coordinator's pure functions: placement, recovery and verdicts.
#include "common/spec/run_spec.h"
#include "coordinator/cluster/placement.h"
#include "coordinator/cluster/recovery.h"
#include "coordinator/verdict/differences.h"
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
  // No waiting would help here.
  const Placement split = Place(pairs, {{Worker(3, {0, 1, 2}), Worker(1, {0})}});
  EXPECT_THAT(WorkersOf(split), ElementsAre(0, 0, 0, 1));
  EXPECT_TRUE(split.splits_blocks);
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

TEST(RecoveryTest, TakesTheLargestMeshThatFitsAndKeepsTheAxesThatSplitMemory) {
  v1::Run run;
  v1::MeshShape mesh;
  mesh.set_replicate(2);
  mesh.set_shard(3);
  mesh.set_tensor(2);
  *run.mutable_spec()->mutable_mesh() = WithAllAxes(mesh);
  const auto largest = [&](int slots) {
    const std::optional<v1::MeshShape> found = LargestMesh(run, slots);
    return found ? MeshText(*found) : "none";
  };
  EXPECT_EQ(largest(99), "replicate=2,shard=3,tensor=2");
  EXPECT_EQ(largest(11), "replicate=2,shard=2,tensor=2");
  EXPECT_EQ(largest(7), "shard=3,tensor=2");
  EXPECT_EQ(largest(3), "shard=3");
  EXPECT_EQ(largest(0), "none");
  run.mutable_spec()->mutable_min_mesh()->set_tensor(2);
  EXPECT_EQ(largest(3), "tensor=2");
  EXPECT_EQ(largest(1), "none");
  run.set_too_few_ranks(2);
  EXPECT_EQ(largest(3), "none");
  EXPECT_EQ(FewestRanks(run), 4);
  // Its bits would change with the mesh.
  run.mutable_spec()->clear_min_mesh();
  run.mutable_spec()->set_reduction(v1::JobSpec::NATIVE);
  EXPECT_EQ(largest(11), "none");
}

// Each step has the subjects LOSS loss, GRADIENT b and GRADIENT a, whose norms are their
// fingerprints.
std::optional<v1::Difference> Compare(const std::vector<std::vector<int>>& reference,
                                      const std::vector<std::vector<int>>& candidate) {
  const auto source = [](const std::vector<std::vector<int>>& steps) {
    return [&steps](int step) -> absl::StatusOr<std::optional<v1::Observation>> {
      if (step >= std::ssize(steps)) return std::nullopt;
      v1::Observation observation;
      for (const auto& [phase, name] :
           {std::pair{v1::LOSS, "loss"}, {v1::GRADIENT, "b"}, {v1::GRADIENT, "a"}}) {
        if (step > 0) break;
        observation.add_subjects()->set_phase(phase);
        observation.mutable_subjects()->rbegin()->set_tensor(name);
      }
      observation.mutable_fingerprints()->Add(steps[step].begin(), steps[step].end());
      observation.mutable_norms()->Add(steps[step].begin(), steps[step].end());
      return observation;
    };
  };
  return FirstDifference(Observed(source(reference)), Observed(source(candidate))).value();
}

// N12: gradients that are off by a constant are caught though the loss agrees.
TEST(VerdictTest, NamesTheFirstTensorThatDiffersAndItsRatio) {
  EXPECT_FALSE(Compare({{1, 4, 8}, {1, 4, 8}}, {{1, 4, 8}, {1, 4, 8}}));
  const v1::Difference found =
      Compare({{1, 4, 8}, {1, 4, 8}, {1, 4, 8}}, {{1, 4, 8}, {1, 1, 2}, {2, 1, 2}}).value();
  EXPECT_EQ(found.step(), 1);
  EXPECT_EQ(found.phase(), v1::GRADIENT);
  EXPECT_EQ(found.tensor(), "b");
  EXPECT_EQ(found.ratio(), 0.25);
}

TEST(VerdictTest, AMissingStepIsADifference) {
  EXPECT_EQ(Compare({{1, 4, 8}, {1, 4, 8}}, {{1, 4, 8}}).value().step(), 1);
}

}  // namespace
}  // namespace lockstep
