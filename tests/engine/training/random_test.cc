#include "worker/engine/mesh/random.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <cmath>

#include "gtest/gtest.h"
#include "tests/engine/training/helpers.h"

namespace lockstep {
namespace {

const std::vector<Mesh::Axis> kLine = {{"x", 4}};
const std::vector<Mesh::Axis> kSquare = {{"i", 2}, {"j", 2}};
const Placement kRows = Placement::Shard(0);
const Placement kColumns = Placement::Shard(1);
const std::vector<Placements> kSevenLayouts = {
    {kRows, kColumns},  {kColumns, kRows},  {kRows, kWhole}, {kWhole, kRows},
    {kColumns, kWhole}, {kWhole, kColumns}, {kWhole, kWhole}};
constexpr Distribution kUniform = {Distribution::kUniform, 0, 1};
constexpr Distribution kNormal = {Distribution::kNormal, 0, 1};
const at::TensorOptions kMeta = at::TensorOptions(at::kFloat).device(at::kMeta);

// Three that fill a tensor, and then those of rand_like, randn_like and randint_like.
std::vector<Distribution> Distributions(at::IntArrayRef shape) {
  return {KaimingUniform(shape, 0),
          {Distribution::kNormal, 1.5, 0.8},
          {Distribution::kUniform, 0, 1.2},
          kUniform,
          kNormal,
          {Distribution::kIntegers, 0, 100}};
}

DistributedTensor Draw(Random& random, const DistributedTensor& tensor, size_t op) {
  const Distribution of = Distributions(tensor.shape())[op];
  if (op >= 3) return random.Like(tensor, of);
  random.Fill(tensor, of);
  return tensor;
}

// The blocks of two ranks are equal if and only if they have the same `kind`.
void ExpectKinds(const Mesh& mesh, const at::Tensor& local,
                 const std::function<int(int rank)>& kind) {
  const std::vector<at::Tensor> blocks = FromAll(mesh, local);
  for (int other = 0; other < std::ssize(blocks); ++other) {
    EXPECT_EQ(blocks[other].equal(local), kind(other) == kind(mesh.rank()))
        << "beside rank " << other;
  }
}

void ExpectAllDiffer(const Mesh& mesh, const at::Tensor& local) {
  ExpectKinds(mesh, local, std::identity());
}
void ExpectAllEqual(const Mesh& mesh, const at::Tensor& local) {
  ExpectKinds(mesh, local, [](int) { return 0; });
}

TEST(RandomTest, BlocksDiffer) {
  OnMesh(kLine, [](const Mesh& mesh) {
    Random random(0);
    for (size_t op = 0; op < 12; ++op) {
      ExpectAllDiffer(
          mesh, Draw(random, {mesh, {8, 4}, {kColumns}, op < 6 ? at::kFloat : at::kHalf}, op % 6)
                    .local());
    }
  });
}

TEST(RandomTest, OutsideTheRegionABlockIsAPlainTensor) {
  OnMesh(kLine, [](const Mesh& mesh) {
    Random random(mesh.rank());
    Random plain(mesh.rank());
    random.set_region(false);
    for (size_t op = 0; op < 12; ++op) {
      const at::Tensor want = at::empty({8, 4}, op < 6 ? at::kFloat : at::kHalf);
      plain.Fill(want, Distributions({8, 4})[op % 6]);
      EXPECT_TRUE(
          Draw(random, {mesh, {32, 4}, {kRows}, want.options()}, op % 6).local().equal(want));
    }
  });
}

TEST(RandomTest, ReplicasAgreeOnlyInTheRegion) {
  OnMesh(kLine, [](const Mesh& mesh) {
    Random random(mesh.rank());
    const DistributedTensor tensor =
        DistributedTensor(mesh, {1024, 2048}, {kWhole}, kMeta).Allocated();
    EXPECT_TRUE(random.region());
    random.Fill(tensor, kUniform);
    ExpectAllEqual(mesh, tensor.local());
    random.set_region(false);
    EXPECT_FALSE(random.region());
    random.Fill(tensor, kUniform);
    ExpectAllDiffer(mesh, tensor.local());
  });
}

at::Tensor InitialiseLinear(const Mesh& mesh, int64_t size, const Placements& placements) {
  Random random(mesh.rank());
  const auto declared =
      DistributedTensor::Distribute(at::empty({size, size}, kMeta), mesh, placements);
  random.Fill(declared, DefaultUniform(declared.shape()));
  EXPECT_TRUE(declared.local().is_meta());
  EXPECT_FALSE(random.seed());
  const DistributedTensor weight = declared.Allocated();
  random.Fill(weight, DefaultUniform(weight.shape()));
  EXPECT_TRUE(weight.local().is_cpu());
  EXPECT_TRUE(random.seed());
  EXPECT_LE(weight.local().abs().max().item<double>(), 1 / std::sqrt(size));
  return weight.local();
}

TEST(RandomTest, DeferredInitialisationGivesEveryRowItsOwnValues) {
  OnMesh(kLine,
         [](const Mesh& mesh) { ExpectAllDiffer(mesh, InitialiseLinear(mesh, 4, {kRows})); });
  OnMesh(kSquare, [](const Mesh& mesh) {
    ExpectAllDiffer(mesh, InitialiseLinear(mesh, 4, {Placement::ShardLast(0), kRows}));
  });
}

TEST(RandomTest, OnlyReplicasShareInitialValues) {
  OnMesh({{"replicate", 2}, {"shard", 2}, {"tp", 2}}, [](const Mesh& mesh) {
    const at::Tensor block = InitialiseLinear(mesh, 8, {kWhole, Placement::ShardLast(0), kRows});
    EXPECT_EQ(block.size(0), 2);
    ExpectKinds(mesh, block, [](int rank) { return rank % 4; });
  });
}

TEST(RandomTest, TheFirstDrawStartsTheStreamFromTheSeedOfTheMeshsFirstRank) {
  OnRanks(4, [](Process& process) {
    // A seed of 0 alone would not tell a broadcast from none.
    for (const uint64_t base : {uint64_t{0}, uint64_t{1000}, uint64_t{1} << 63}) {
      for (const std::vector<int>& ranks : {std::vector{0, 1, 2, 3}, {2, 0, 3, 1}}) {
        const Mesh mesh(process, kLine, ranks);
        Random random(base + process.rank());
        const auto tensor = DistributedTensor::Distribute(at::ones({4}), mesh, {kRows});
        EXPECT_FALSE(random.seed());
        random.Fill(tensor, kUniform);
        EXPECT_EQ(random.seed(), base + ranks[0]);
        const at::Tensor alone = at::empty({4});
        Random(base + ranks[0]).Fill(alone, kUniform);
        EXPECT_TRUE(tensor.Whole().equal(alone));
      }
    }
  });
}

TEST(RandomTest, ManualSeedsNeedMembershipAndNoCommunication) {
  OnRanks(4, [](Process& process) {
    const Mesh mesh(process, kLine);
    Random random(99);
    EXPECT_FALSE(random.seed());
    random.ManualSeed(process.rank(), mesh);
    EXPECT_EQ(random.seed(), process.rank());
    random.ManualSeed(1234, mesh);
    random.Fill({mesh, {4}, {kRows}, at::kFloat}, kUniform);
    EXPECT_EQ(random.seed(), 1234);
    EXPECT_EQ(process.collectives(), 0);
    FromAll(mesh, at::ones({1}));
    EXPECT_EQ(process.collectives(), 1);
    try {
      random.ManualSeed(1, Mesh(process, {{"x", 1}}, {(process.rank() + 1) % 4}));
      ADD_FAILURE();
    } catch (const c10::Error& error) {
      EXPECT_NE(error.msg().find("must be a member"), std::string::npos);
    }
  });
}

TEST(RandomTest, StagesDrawFromSeedsOfTheirOwn) {
  OnMesh({{"stage", 2}, {"spmd", 2}}, [](const Mesh& mesh) {
    const Mesh stage = mesh.SubMesh({"spmd"});
    Random random(0);
    random.ManualSeed(123 + mesh.coordinate("stage"), stage);
    ExpectAllDiffer(mesh, random.Like({stage, {4, 2}, {kRows}, at::kFloat}, kNormal).local());
    EXPECT_EQ(random.seed(), 123 + mesh.coordinate("stage"));
  });
}

TEST(RandomTest, ReplicasDropTheSameElements) {
  OnMesh(kLine, [](const Mesh& mesh) {
    Random random(mesh.rank());
    const DistributedTensor drawn =
        random.Like({mesh, {4, 4}, {kColumns}, at::kFloat}, kUniform).Redistribute({kWhole});
    const at::Tensor dropped = random.Dropout(drawn, 0.2).local();
    ExpectAllEqual(mesh, dropped);
    EXPECT_TRUE(
        dropped.eq(0).logical_or(dropped.isclose(drawn.local().div(0.8))).all().item<bool>());
  });
}

TEST(RandomTest, ALocalSeedLeavesTheStreamAlone) {
  OnMesh(kLine, [](const Mesh& mesh) {
    Random random(0);
    for (const Distribution of : {kUniform, kNormal}) {
      ExpectAllDiffer(mesh, random.Like({mesh, {4, 16}, {kColumns}, at::kFloat}, of).local());
      random.SeedLocally(mesh.rank());
      ExpectAllEqual(mesh, random.Like({mesh, {4, 16}, {kWhole}, at::kFloat}, of).local());
    }
  });
}

TEST(RandomTest, ABlockIsItsSliceAndNoOther) {
  OnMesh(kSquare, [](const Mesh& mesh) {
    Random random(mesh.rank());
    auto tensor = DistributedTensor::Distribute(at::ones({4, 4}), mesh, {kWhole, kWhole});
    for (const Placements& layout : kSevenLayouts) {
      tensor = tensor.Redistribute(layout);
      random.Fill(tensor, kUniform);
      const at::Tensor& block = tensor.local();
      const at::Tensor whole = tensor.Whole();
      for (int64_t row = 0; row < 4; row += block.size(0)) {
        for (int64_t column = 0; column < 4; column += block.size(1)) {
          EXPECT_EQ(
              whole.narrow(0, row, block.size(0)).narrow(1, column, block.size(1)).equal(block),
              (tensor.offsets() == std::vector{row, column}));
        }
      }
    }
  });
}

TEST(RandomTest, EveryLayoutAssemblesToTheResultOfOneDevice) {
  OnRanks(4, [](Process& process) {
    const Mesh mesh(process, kSquare);
    const Mesh alone(process, {{"x", 1}}, {process.rank()});
    std::vector<Placements> layouts = kSevenLayouts;
    layouts.insert(layouts.end(),
                   {{kRows, kRows}, {kColumns, kColumns}, {Placement::ShardLast(0), kRows}});
    Random spread(7);
    Random single(7);
    for (const Placements& layout : layouts) {
      for (const std::vector<int64_t>& shape : {std::vector<int64_t>{8, 4}, {5, 7}, {1, 3}}) {
        for (const at::ScalarType dtype : {at::kFloat, at::kHalf}) {
          const auto ours = DistributedTensor::Distribute(at::ones(shape, dtype), mesh, layout);
          const auto one = DistributedTensor::Distribute(at::ones(shape, dtype), alone, {kWhole});
          for (size_t op = 0; op < 6; ++op)
            EXPECT_TRUE(Draw(spread, ours, op).Whole().equal(Draw(single, one, op).local()));
          const Distribution coin = {Distribution::kBernoulli, 0.5, 1};
          EXPECT_TRUE(spread.Like(ours, coin).Whole().equal(single.Like(one, coin).local()));
          EXPECT_TRUE(spread.Dropout(ours, 0.3).Whole().equal(single.Dropout(one, 0.3).local()));
        }
      }
    }
  });
}

}  // namespace
}  // namespace lockstep
