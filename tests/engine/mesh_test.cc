// Ranks are threads here, joined by real Gloo groups.
#include "worker/engine/mesh/mesh.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <barrier>
#include <thread>

#include "common/file.h"
#include "gtest/gtest.h"
#include "worker/engine/graph/call.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/mesh/random_stream.h"
#include "worker/engine/observe/measure.h"

namespace lockstep {
namespace {

void OnMesh(int rows, int columns, const std::function<void(Mesh&)>& body) {
  const int ranks = rows * columns;
  const std::string file = testing::TempDir() + RandomHex();
  std::barrier done(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      Mesh mesh({{"rows", rows}, {"columns", columns}}, rank, at::kCPU,
                ConnectThroughFile(file, ranks, at::kCPU, "127.0.0.1"));
      body(mesh);
      done.arrive_and_wait();
    });
  }
}

TEST(MeshTest, GroupsHoldTheRanksAlongAnAxis) {
  OnMesh(2, 3, [](Mesh& mesh) {
    const at::Tensor ranks = at::zeros({3}, at::kLong);
    ranks[mesh.coordinate(1)] = mesh.rank();
    mesh.group("columns").AllGather(ranks).Wait();
    EXPECT_TRUE(ranks.equal(at::arange(3) + 3 * mesh.coordinate(0)));
    std::array<int64_t, 1> sum = {mesh.rank()};
    mesh.group("rows").SumIntegers(sum);
    EXPECT_EQ(sum[0], 2 * mesh.coordinate(1) + 3);
  });
}

TEST(DistributedTensorTest, BlocksMayBeUnevenOrEmpty) {
  OnMesh(1, 4, [](Mesh& mesh) {
    const auto length = [&](int64_t size) {
      return DistributedTensor(mesh, {size}, {Placement::Replicate(), Placement::Shard(0)},
                               at::kFloat)
          .local()
          .numel();
    };
    EXPECT_EQ(length(10), (std::array{3, 3, 3, 1}[mesh.rank()]));
    EXPECT_EQ(length(5), (std::array{2, 2, 1, 0}[mesh.rank()]));
    EXPECT_THROW(DistributedTensor(mesh, {4}, {Placement::Replicate()}, at::kFloat), c10::Error);
  });
}

// N6, N7: every layout draws its part of the one-device tensor, and counts each element once.
TEST(DistributedTensorTest, EveryLayoutHasTheValuesAndMeasuresOfOneDevice) {
  const Distribution normal = {Distribution::kNormal, 0, 1};
  const at::Tensor whole = at::empty({5, 301});
  FillRandom(whole, 0, RandomStream(7).key(), normal);
  const at::Tensor fingerprint = at::zeros({}, at::kLong);
  AddFingerprint(whole, 0, fingerprint);
  const std::vector<Placement> choices = {Placement::Replicate(), Placement::Shard(0),
                                          Placement::Shard(1)};
  OnMesh(2, 3, [&](Mesh& mesh) {
    for (size_t layout = 0; layout < 9; ++layout) {
      const DistributedTensor tensor(mesh, {5, 301}, {choices[layout / 3], choices[layout % 3]},
                                     at::kFloat);
      RandomStream(7).Fill(tensor, normal);
      const at::Tensor& block = tensor.local();
      EXPECT_TRUE(block.equal(whole.narrow(0, tensor.offsets()[0], block.size(0))
                                  .narrow(1, tensor.offsets()[1], block.size(1))));
      const Measurement measured = Measure(mesh, std::vector<Share>{tensor.OwnRuns()})[0];
      EXPECT_EQ(measured.fingerprint, fingerprint.item<int64_t>());
      EXPECT_NEAR(measured.norm, whole.to(at::kDouble).norm().item<double>(), 1e-12);
    }
  });
}

// N7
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

}  // namespace
}  // namespace lockstep
