#include "worker/engine/mesh/mesh.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>

#include <numeric>
#include <random>

#include "gtest/gtest.h"
#include "tests/engine/training/helpers.h"
#include "worker/engine/graph/call.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/mesh/ordered_scatter.h"
#include "worker/engine/mesh/random_stream.h"
#include "worker/engine/observe/measure.h"

namespace lockstep {
namespace {

const std::vector<Mesh::Axis> kTwoByThree = {{"rows", 2}, {"columns", 3}};

TEST(MeshTest, GroupsHoldTheRanksAlongAnAxis) {
  OnMesh(kTwoByThree, [](const Mesh& mesh) {
    const at::Tensor ranks = at::zeros({3}, at::kLong);
    ranks[mesh.coordinate(1)] = mesh.rank();
    mesh.group("columns").AllGather(ranks).Wait();
    EXPECT_TRUE(ranks.equal(at::arange(3) + 3 * mesh.coordinate(0)));
    std::array<int64_t, 1> sum = {mesh.rank()};
    mesh.group("rows").SumIntegers(sum);
    EXPECT_EQ(sum[0], 2 * mesh.coordinate(1) + 3);
  });
}

// Lengths on both sides of the one from which a message is read out of its sender's memory.
TEST(MeshTest, MessagesOfAnySizeArriveWhicheverIsAwaitedFirst) {
  OnMesh({{"x", 3}}, [](const Mesh& mesh) {
    const auto message = [](int round, int from, int to) {
      constexpr std::array kLengths = {0, 1, (1 << 14) - 1, 1 << 14, 300'001};
      return at::arange(kLengths.at((round + from + 2 * to) % 5)) + (100 * round + 10 * from + to);
    };
    std::vector<Transfer> transfers;
    std::vector<std::vector<at::Tensor>> arrived(5);
    for (int round = 0; round < 5; ++round) {
      std::vector<at::Tensor> send;
      for (int other = 0; other < 3; ++other) {
        send.push_back(message(round, mesh.rank(), other));
        arrived[round].push_back(message(round, other, mesh.rank()).zero_());
      }
      transfers.push_back(mesh.world().AllToAll(arrived[round], send, at::kLong));
    }
    for (int turn = 0; turn < 5; ++turn) {
      const int round = (4 - turn + 2 * mesh.rank()) % 5;
      transfers[round].Wait();
      for (const int other : {(mesh.rank() + 1) % 3, (mesh.rank() + 2) % 3})
        EXPECT_TRUE(arrived[round][other].equal(message(round, other, mesh.rank()))) << round;
    }
  });
}

TEST(MeshTest, ASubMeshHoldsTheCallerAndRanksOutsideHaveNoData) {
  OnRanks(4, [](Process& process) {
    const Mesh column = Mesh(process, {{"rows", 2}, {"columns", 2}}).SubMesh({"rows"});
    std::array<int64_t, 1> sum = {process.rank()};
    column.world().SumIntegers(sum);
    EXPECT_EQ(sum[0], 2 + 2 * (process.rank() % 2));

    const Mesh some(process, {{"x", 2}}, {3, 1});
    const auto tensor =
        DistributedTensor::Distribute(at::ones({4}) * process.rank(), some, {Placement::Shard(0)});
    EXPECT_TRUE(tensor.Whole().equal(at::ones({process.rank() % 2 == 1 ? 4 : 0}) * 3));
    EXPECT_THROW(DistributedTensor(some, {4}, {kWhole, kWhole}, at::kFloat), c10::Error);
  });
}

TEST(DistributedTensorTest, SevenPlacementsHaveTheirIndicesAndBlocks) {
  OnMesh({{"i", 2}, {"j", 2}}, [](const Mesh& mesh) {
    const Placement rows = Placement::Shard(0);
    const Placement columns = Placement::Shard(1);
    const at::Tensor whole = at::arange(16.0).view({4, 4});
    const auto half = [&](const at::Tensor& of, int dim, int axis) {
      return of.chunk(2, dim)[mesh.coordinate(axis)];
    };
    const std::vector<std::tuple<Placements, std::array<int, 4>, at::Tensor>> table = {
        {{rows, columns}, {0, 1, 2, 3}, half(half(whole, 0, 0), 1, 1)},
        {{columns, rows}, {0, 2, 1, 3}, half(half(whole, 0, 1), 1, 0)},
        {{rows, kWhole}, {0, 0, 1, 1}, half(whole, 0, 0)},
        {{kWhole, rows}, {0, 1, 0, 1}, half(whole, 0, 1)},
        {{columns, kWhole}, {0, 0, 1, 1}, half(whole, 1, 0)},
        {{kWhole, columns}, {0, 1, 0, 1}, half(whole, 1, 1)},
        {{kWhole, kWhole}, {0, 0, 0, 0}, whole},
        // Two axes on one dim: in their order, and as FSDP over tensor parallelism.
        {{rows, rows}, {0, 1, 2, 3}, half(half(whole, 0, 0), 0, 1)},
        {{Placement::ShardLast(0), rows}, {0, 2, 1, 3}, half(half(whole, 0, 1), 0, 0)},
        {{Placement::ShardLast(0), kWhole}, {0, 0, 1, 1}, half(whole, 0, 0)}};
    auto tensor = DistributedTensor::Distribute(whole + mesh.rank(), mesh, {kWhole, kWhole});
    for (const auto& [placements, indices, block] : table) {
      tensor = tensor.Redistribute(placements);
      EXPECT_EQ(tensor.ShardIndex(), indices[mesh.rank()]);
      EXPECT_TRUE(tensor.local().equal(block));
    }
  });
}

at::Tensor GradientOf(const at::Tensor& output, const at::Tensor& input, const at::Tensor& seed) {
  return torch::autograd::grad({output}, {input}, {seed})[0];
}

TEST(DistributedTensorTest, EveryMoveKeepsTheValueAndHasItsBackward) {
  OnMesh({{"x", 4}}, [](const Mesh& mesh) {
    for (const auto& [length, blocks] :
         {std::pair{10, std::array{3, 3, 3, 1}}, {5, {2, 2, 1, 0}}}) {
      const at::Tensor whole = at::arange(3.0 * length).view({length, 3});
      const at::Tensor seed = whole.flip(0) + 1;
      const auto block = [&](const at::Tensor& of, const Placement& placement) {
        return DistributedTensor::Distribute(of, mesh, {placement.dim ? placement : kWhole})
            .local();
      };
      EXPECT_EQ(block(whole, Placement::Shard(0)).size(0), blocks[mesh.rank()]);
      // Terms whose reduction is `whole`.
      const double rank = mesh.rank();
      const std::vector<std::pair<Placement, at::Tensor>> forms = {
          {kWhole, whole},
          {Placement::Shard(0), block(whole, Placement::Shard(0))},
          {Placement::Shard(1), block(whole, Placement::Shard(1))},
          {Placement::Partial(), whole / 4 + (rank - 1.5)},
          {Placement::Partial(Placement::kAverage), whole + (rank - 1.5)},
          {Placement::Partial(Placement::kMin), whole + rank},
          {Placement::Partial(Placement::kMax), whole - rank}};
      for (const auto& [from, local] : forms) {
        for (const auto& [to, unused] : forms) {
          const DistributedTensor source(mesh, {length, 3}, {from}, local.clone().requires_grad_());
          if (from.dim && to.reduction) {
            EXPECT_THROW(source.Redistribute({to}), c10::Error);
            continue;
          }
          const DistributedTensor moved = source.Redistribute({to});
          EXPECT_TRUE(moved.Whole().equal(whole));
          // Gradients are never summed: each rank ends with its own block of the one gradient.
          EXPECT_TRUE(
              GradientOf(moved.local(), source.local(), block(seed, to)).equal(block(seed, from)));
        }
      }
      // A gradient that is itself partial is all-reduced.
      const DistributedTensor source(mesh, {length, 3}, {kWhole}, whole.clone().requires_grad_());
      EXPECT_TRUE(GradientOf(source.Redistribute({Placement::Partial()}).LocalForOwnUse(),
                             source.local(), seed * rank)
                      .equal(seed * 6));
    }
  });
}

// Every layout draws its part of the one-device tensor, and counts each element once.
TEST(DistributedTensorTest, EveryLayoutHasTheValuesAndMeasuresOfOneDevice) {
  const Distribution normal = {Distribution::kNormal, 0, 1};
  const at::Tensor whole = at::empty({5, 301});
  FillRandom(whole, 0, RandomStream(7).key(), normal);
  const at::Tensor fingerprint = at::zeros({}, at::kLong);
  AddFingerprint(whole, 0, fingerprint);
  const std::vector<Placement> choices = {Placement::Replicate(), Placement::Shard(0),
                                          Placement::Shard(1)};
  OnMesh(kTwoByThree, [&](const Mesh& mesh) {
    for (size_t layout = 0; layout < 9; ++layout) {
      const DistributedTensor tensor(mesh, {5, 301}, {choices[layout / 3], choices[layout % 3]},
                                     at::kFloat);
      RandomStream(7).Fill(tensor.Ranges(), normal);
      const at::Tensor& block = tensor.local();
      EXPECT_TRUE(block.equal(whole.narrow(0, tensor.offsets()[0], block.size(0))
                                  .narrow(1, tensor.offsets()[1], block.size(1))));
      const Measurement measured = Measure(mesh, std::vector<Share>{tensor.OwnRanges()}).tensors[0];
      EXPECT_EQ(measured.fingerprint, fingerprint.item<int64_t>());
      EXPECT_NEAR(measured.norm, whole.to(at::kDouble).norm().item<double>(), 1e-12);
    }
  });
}

TEST(DropoutTest, MasksFollowTheSampleAndNeverRepeat) {
  Graph graph;
  for (int site = 0; site < 2; ++site) {
    graph.nodes.push_back(MakeNode("lockstep::dropout", {Argument::Of(0),
                                                         Argument::Constant(0.5),
                                                         {.kind = Argument::kTraining},
                                                         Argument::Constant(false),
                                                         {.kind = Argument::kRandomKey}})
                              .value());
    graph.nodes.back().results = {1};
  }
  const auto masks = [&](int site, int64_t step, int64_t first_row, int64_t rows) {
    Values values = {at::ones({rows, 99}), {}};
    RunNode(graph, site, {.seed = 7, .step = step, .first_row = first_row, .rows = rows}, values);
    return values[1].toTensor();
  };
  EXPECT_TRUE(at::cat({masks(0, 1, 0, 3), masks(0, 1, 3, 2)}).equal(masks(0, 1, 0, 5)));
  const at::Tensor all = at::cat({masks(0, 1, 0, 5), masks(1, 1, 0, 5), masks(0, 2, 0, 5)});
  EXPECT_EQ(all.unsqueeze(0).eq(all.unsqueeze(1)).all(2).sum().item<int>(), 15);
}

TEST(OrderedScatterTest, HostsChangeNoBitOfAnyPiece) {
  constexpr int kRanks = 6;
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0, 1, 1, 1},
                                        {0, 1, 1, 1, 1, 2},
                                        {0, 0, 1, 1, 0, 0},
                                        {0, 1, 2, 3, 4, 5}}) {
    const auto body = [](Process& process) {
      Communicator& group = Mesh(process, {{"all", kRanks}}).world();
      std::mt19937 random(3);
      for (int trial = 0; trial < 30; ++trial) {
        // With fewer tiles or elements than ranks, some have none.
        const int tiles = 1 + static_cast<int>(random() % 20);
        OrderedScatter::Layout layout = {tiles,
                                         {},
                                         static_cast<int64_t>(1 + random() % 50),
                                         at::kFloat,
                                         std::vector<int>(kRanks)};
        for (int rank = 0; rank < kRanks; ++rank)
          layout.held.push_back(PartOf(tiles, kRanks, rank));
        std::iota(layout.pieces.begin(), layout.pieces.end(), 0);
        std::ranges::shuffle(layout.pieces, random);
        const auto sum_of = [&](TileRange range) {
          TreeSum<at::Tensor> sum(tiles);
          for (int tile = range.begin; tile < range.end; ++tile) {
            const at::Tensor term = at::empty({layout.elements});
            FillRandom(term, tile * 100L, {static_cast<uint64_t>(trial), 0},
                       {Distribution::kNormal, 0, 1});
            sum.Add(tile, term);
          }
          return sum.Take();
        };
        const auto own = sum_of(layout.held[group.rank()]);
        TreeSum<at::Tensor> total(tiles);
        OrderedScatter(group, layout, [&](size_t k, int64_t begin, int64_t length) {
          return own[k].sum.narrow(0, begin, length);
        }).AddTo(total);
        const int piece = layout.pieces[group.rank()];
        EXPECT_TRUE(
            total.Take()[0].sum.equal(sum_of({0, tiles})[0].sum.tensor_split(kRanks)[piece]))
            << trial;
      }
    };
    OnRanks(kRanks, body, hosts);
  }
}

}  // namespace
}  // namespace lockstep
