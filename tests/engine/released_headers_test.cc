// A program written against the headers and the Bazel labels of release 0.2. It must keep compiling
// and passing as it is, so never update it to a newer name.
#include <ATen/ops/full.h>

#include "gtest/gtest.h"
#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/mesh/mesh.h"
#include "worker/engine/mesh/moves.h"
#include "worker/engine/mesh/random.h"
#include "worker/engine/mesh/tiles.h"
#include "worker/engine/models/modules.h"
#include "worker/engine/train/axes.h"
#include "worker/engine/train/session.h"

namespace lockstep {
namespace {

// A group of one rank never connects.
Process Alone() {
  return {0, at::kCPU,
          ConnectThroughFile(testing::TempDir() + "meet", 1, at::kCPU, "127.0.0.1", Watch{})};
}

TEST(ReleasedHeadersTest, TensorsMovesAndRandomNumbers) {
  Process process = Alone();
  const Mesh mesh(process, {{"x", 1}});
  const DistributedTensor tensor(mesh, {4, 3}, {Placement::Shard(0, {0, 4})}, at::kFloat);
  Random random(1);
  random.ManualSeed(7, mesh);
  random.Fill(tensor, DefaultUniform(tensor.shape()));
  const std::vector<lockstep::Run> runs = tensor.Runs();
  EXPECT_TRUE(runs.at(0).Unstriped().at(0).values.equal(tensor.Whole().view(-1)));
  EXPECT_EQ(tensor.OwnRuns().at(0).first, 0);

  const Slices slices = {&mesh.group("x"), 2};
  const Cut cut = Cut::Evenly(0, 4, 2);
  EXPECT_EQ(cut.borders, (std::vector<int64_t>{0, 2, 4}));
  const std::vector<at::Tensor> halves = Apply({Move::kSplit, cut}, slices, {tensor.local()});
  EXPECT_TRUE(Apply({Move::kGather, cut}, slices, halves)[0].equal(tensor.local()));
  EXPECT_TRUE(Apply({Move::kReduce}, slices, halves)[0].equal(halves[0].add(halves[1])));
  EXPECT_EQ(Move{Move::kExtend}.Adjoint().kind, Move::kFold);

  const Deal deal = {2, 1, 1, Sharding::kGradients};
  EXPECT_EQ(deal.TilesOfTeam(deal.TeamOf(0)).size(), 2 * deal.teams() * deal.team_size());
  const DataTiles tiles = {&mesh.world(), deal, {}};
  EXPECT_TRUE(GatherTiles(tiles, 0, false, halves)[1].equal(tensor.local()));
}

TEST(ReleasedHeadersTest, ASessionTrains) {
  Builder b(at::kFloat);
  b.BeginUnit("only");
  const Term x =
      b.AddInput({.name = "input", .dtype = at::kFloat, .shape = std::vector<Bounds>(2)});
  const Term y = b.Call("aten::linear", {Dropout(b, x, 0), b.Parameter("weight", {1, 2}, 1.0)});
  const Model model = b.Finish(b.Call("aten::mean", {y}));

  v1::Optimizer optimizer;
  optimizer.mutable_sgd()->set_momentum(0.5);
  const Session::Options options = {
      Deal(), {1, 1}, {0, 1},      true, 0, optimizer, {ParameterRule{0, 1, 0}},
      {},     false,  Savers{true}};
  Process process = Alone();
  const Mesh mesh(process, {{kPipelineAxis, 1},
                            {kReplicateAxis, 1},
                            {kShardAxis, 1},
                            {kTensorAxis, 1},
                            {kSpatialAxis, 1}});
  const Part part = Partition(model, {}, {}, {TileRange{0, 1}, TileRange{0, 1}}).value();
  Session session(mesh, model, part, options);
  ASSERT_TRUE(session.Load({Session::Start{{2.0}}}, Scaler()).ok());

  // Both weights are 2 and every input is 3, so the loss is 12 and each pass's gradient is 3.
  for (const bool syncs : {false, true}) {
    session.set_sync(syncs);
    session.Forward(1, {Tile{0, 4, {at::full({4, 2}, 3.0F)}}}, Followers{});
    session.Backward();
    EXPECT_EQ(session.loss().mean(), 12);
  }
  EXPECT_TRUE(session.answers_for_tiles());
  const std::vector<Share> gradients = {session.SharesOfGradients().at(0)};
  EXPECT_TRUE(TotalNorm(mesh, gradients).equal(session.GradientNorm()));
  session.Step(session.GradientNorm(), 0.25);
  EXPECT_EQ(session.updates(0), 1);
  EXPECT_EQ(Optimizer::StateNames(session.options().optimizer).at(0), "momentum_buffer");
  EXPECT_TRUE(session.ShareOfOptimizerState(0, 0).at(0).values.equal(at::full({2}, 6.0F)));
  EXPECT_TRUE(session.ShareOfState(0).at(0).values.equal(at::full({2}, 0.5F)));
  session.Eval();
  session.Forward(2, {Tile{0, 1, {at::full({1, 2}, 1.0F)}}});
  EXPECT_EQ(session.loss().mean(), 1);
}

}  // namespace
}  // namespace lockstep
