#include "worker/engine/train/session.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "gmock/gmock.h"
#include "tests/engine/training/helpers.h"
#include "worker/engine/execute/cuda_graph_runner.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/mesh/axes.h"
#include "worker/engine/models/modules.h"

namespace lockstep {
namespace {

// Linear layers of these widths, each a unit. The loss is the output's sum, or its norm.
Model Chain(const Ints& widths, bool takes_norm) {
  Builder b(at::kFloat);
  Term x = b.AddInput({.name = "input", .dtype = at::kFloat, .shape = std::vector<Bounds>(2)});
  for (size_t i = 1; i < widths.size(); ++i) {
    b.BeginUnit(std::to_string(i));
    x = AddLinear(b, std::to_string(i), x, widths[i - 1], widths[i]);
  }
  return b.Finish(b.Call(takes_norm ? "aten::linalg_vector_norm" : "aten::sum", {x}));
}

struct Recipe {
  Deal deal;
  double lr = 1e-3;
  int64_t bucket_size = INT64_MAX;
  std::optional<double> clip_norm = {};
};

void OnSessions(const Model& model, const Recipe& recipe,
                const std::function<void(Session&, const Mesh&)>& body) {
  Session::Options options;
  options.deal = recipe.deal;
  options.optimizer.mutable_sgd()->set_momentum(0.99);
  if (recipe.clip_norm) options.optimizer.set_clip_norm(*recipe.clip_norm);
  options.savers.bucket_size = recipe.bucket_size;
  OnMesh(TrainingAxes({.replicate = recipe.deal.replicate, .shard = recipe.deal.shard}),
         [&](const Mesh& mesh) {
           Session session(mesh, model, options);
           ASSERT_TRUE(session.Initialise().ok());
           body(session, mesh);
         });
}

void Forward(Session& session, int64_t rows, uint64_t batch = 0) {
  std::vector<Tile> tiles;
  for (const int tile : session.own_tiles()) {
    const at::Tensor input = at::empty({rows, 2});
    FillRandom(input.view(-1), tile * input.numel(), {1, batch}, {});
    tiles.push_back({tile * rows, rows, {input}});
  }
  session.Forward(1, tiles);
}

Deal Sharded(int ranks) { return {ranks, 1, ranks, Sharding::kGradients}; }

double FirstWeightsGradient(const Session& session, const Mesh& mesh) {
  return TotalNorm(mesh, std::array{session.SharesOfGradients()[0]}).item<double>();
}

TEST(SessionTest, AnEvalForwardLeavesNoGradientAndTrainingComesBack) {
  for (const int ranks : {1, 4}) {
    OnSessions(Chain({2, 3, 3, 3, 3, 3, 3}, false), {Sharded(ranks)},
               [](Session& session, const Mesh& mesh) {
                 Forward(session, 2);
                 session.Backward();
                 session.ZeroGradients();
                 session.Eval();
                 Forward(session, 2);
                 EXPECT_EQ(FirstWeightsGradient(session, mesh), 0);
                 session.Train();
                 Forward(session, 2);
                 session.Backward();
                 EXPECT_GT(FirstWeightsGradient(session, mesh), 0);
               });
  }
}

TEST(SessionTest, EvalForwardsRepeatAndLeaveTheGradientsAlone) {
  for (const int64_t bucket_size : {0, 1 << 20}) {
    OnSessions(Chain({2, 3, 3}, true), {.deal = Sharded(2), .bucket_size = bucket_size},
               [](Session& session, const Mesh&) {
                 Forward(session, 10);
                 session.Backward();
                 const double loss = session.loss().mean();
                 const auto norm = session.GradientNorm().item<double>();
                 session.Eval();
                 for (int i = 0; i < 2; ++i) {
                   Forward(session, 10);
                   EXPECT_EQ(session.loss().mean(), loss);
                 }
                 EXPECT_EQ(session.GradientNorm().item<double>(), norm);
               });
  }
}

TEST(SessionTest, ASecondTrainingForwardIsAnError) {
  OnSessions(Chain({2, 3, 4}, false), {Sharded(1)}, [](Session& session, const Mesh&) {
    const auto fails_as = [](const char* text) {
      return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text));
    };
    session.Eval();
    for (int i = 0; i < 5; ++i) Forward(session, 64);
    session.Train();
    Forward(session, 64);
    EXPECT_THAT([&] { Forward(session, 64); }, fails_as("a second forward"));
    EXPECT_THAT([&] { session.Eval(); }, fails_as("a switch to eval"));
    session.Backward();
    EXPECT_THAT([&] { session.Backward(); }, fails_as("needs a training forward"));
  });
}

TEST(SessionTest, OptionsThatDoNotFitTheMeshOrTheModelAreNamed) {
  const Model model = Chain({2, 3, 4}, false);
  v1::Optimizer with_groups;
  with_groups.add_groups()->add_match("*.bias");
  const std::vector<std::pair<Session::Options, std::string>> table = {
      {{.deal = {2, 1, 2}}, "options.deal has replicate=1 and shard=2"},
      {{.deal = {0, 1, 1}}, "needs at least 1"},
      {{.slices = {2, 1}}, "from Partition"},
      {{.stages = {0, 1, 2}}, "options.stages"},
      {{.optimizer = with_groups}, "ApplyGroups"},
      {{.rules = {{}}}, "options.rules has 1 entries, but the model has 4"}};
  OnMesh(TrainingAxes({}), [&](const Mesh& mesh) {
    for (const auto& [options, cause] : table) {
      EXPECT_THAT([&] { Session(mesh, model, options); },
                  testing::ThrowsMessage<c10::Error>(testing::HasSubstr(cause)));
    }
  });
}

TEST(SessionTest, GradientsAddUpWithAndWithoutSync) {
  OnSessions(Chain({2, 3, 3}, true), {{3, 1, 2}}, [](Session& session, const Mesh&) {
    const auto pass = [&] {
      Forward(session, 4);
      session.Backward();
      return session.GradientNorm().item<double>();
    };
    const double once = pass();
    EXPECT_DOUBLE_EQ(pass(), 2 * once);
    session.set_sync(false);
    EXPECT_DOUBLE_EQ(pass(), 2 * once);
    session.set_sync(true);
    EXPECT_DOUBLE_EQ(pass(), 4 * once);
  });
}

// The test's stand-in for a CUDA graph runs the pass again, so only the runner's choices are
// tested: to run a pass (.), to capture it (C), or to launch the graph (L).
TEST(CudaGraphRunnerTest, CapturesAPassThatRepeatsAndLaunchesItOnNewInputs) {
  std::string ways;
  Communicator alone;
  CudaGraphRunner runner(alone, [&](const std::function<void()>& pass) {
    ways += 'C';
    return [&, pass] {
      ways += 'L';
      pass();
    };
  });
  for (const double key : {1, 2, 2, 2, 2, -1, 2, 2, 2}) {
    const at::Tensor input = at::full({}, std::ssize(ways));
    const auto wanted = 2 * input.item<int64_t>();
    const auto pass = [&ways, input] {
      ways += '.';
      return PassResult{{{0, input.mul(2)}}, {}, {}};
    };
    const auto result =
        runner.Run(key < 0 ? std::nullopt : std::optional(std::vector{key}), {input}, pass);
    EXPECT_EQ(result.losses.at(0).item<int64_t>(), wanted);
  }
  // The pass with no key frees the graph, whose memory pool would leave it no room.
  EXPECT_EQ(ways, "...CL.L....CL.");
}

TEST(SessionTest, ShardsHoldTheirShareOfTheStateAndGiveTheBitsOfReplicas) {
  const Model model = Chain({2, 256, 256}, true);
  for (int choice = 0; choice < 8; ++choice) {
    const bool accumulates = (choice & 1) != 0;
    std::set<std::vector<uint64_t>> results;
    for (const Deal& deal : {Deal{2, 2, 1}, Sharded(2)}) {
      const Recipe recipe = {deal, 1e-3, (choice & 2) != 0 ? 0 : INT64_MAX,
                             (choice & 4) != 0 ? std::optional(0.1) : std::nullopt};
      OnSessions(model, recipe, [&](Session& session, const Mesh& mesh) {
        for (int batch = 0; batch < 6; ++batch) {
          const bool syncs = !accumulates || batch % 2 == 1;
          session.set_sync(syncs);
          Forward(session, 5, batch);
          session.Backward();
          if (syncs) session.Step(session.GradientNorm(), recipe.lr);
        }
        std::vector<Share> shares;
        double held = 0;
        double total = 0;
        for (int index = 0; index < std::ssize(model.graph.state); ++index) {
          shares.push_back(session.ShareOfState(index));
          total += static_cast<double>(model.graph.state[index].elements());
          for (const ElementRange& range : session.ShareOfOptimizerState(index, 0))
            held += static_cast<double>(range.values.storage().nbytes()) / sizeof(float);
        }
        EXPECT_NEAR(held / total, 1.0 / deal.shard, 0.03);
        std::vector<uint64_t> bits;
        for (const Measurement& tensor : Measure(mesh, shares).tensors)
          bits.push_back(tensor.fingerprint);
        if (mesh.rank() == 0) results.insert(bits);
      });
    }
    EXPECT_EQ(results.size(), 1) << choice;
  }
}

TEST(GatherTilesTest, JoinsTheBlocksAndSumsTheirGradients) {
  OnMesh({{"data", 2}}, [](const Mesh& mesh) {
    const at::Tensor block = at::full({2, 3}, mesh.rank(), at::kFloat).requires_grad_();
    const at::Tensor all = GatherTiles({&mesh.world(), {2, 2, 1}, {}}, 0, false, {block})[0];
    EXPECT_TRUE(all.equal(at::full({1, 3}, 1.0F).mul(at::full({4, 1}, 1.0F).cumsum(0).gt(2))));
    ASSERT_TRUE(all.requires_grad());
    all.mul(mesh.rank() + 1).sum().backward();
    EXPECT_TRUE(block.grad().equal(at::full({2, 3}, 3.0F)));
  });
}

}  // namespace
}  // namespace lockstep
