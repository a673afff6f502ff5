// Each case runs its graph on two ranks, with a slice each, against the same graph in one piece.
#include "worker/engine/partition/partition.h"

#include <ATen/core/Reduction.h>

#include "tests/engine/graph/graphs.h"
#include "tests/engine/ranks.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// The shapes come from running the graph, as those of an archive do.
absl::StatusOr<Part> PartOfSlices(const Model& model, const Tensors& inputs, CutAxis axis,
                                  int slices, TileRange own) {
  ModelCut cut;
  cut.slices[axis] = slices;
  PerAxis<TileRange> ranges = {TileRange{0, 1}, TileRange{0, 1}};
  ranges[axis] = own;
  return Partition(model, Evaluate(model.graph, inputs).values, cut, ranges);
}

// What the partition has made of a model along one axis.
struct Partitioned {
  // Describes a value as "whole", or as "dim D: " and the borders of its slices within each part.
  std::string ShardingOf(Term term) const {
    const std::optional<Cut>& cut = part.cells.at(term.id).cuts[axis];
    if (!cut) return "whole";
    std::string text = absl::StrCat("dim ", cut->dim, ":");
    for (const int64_t border : cut->borders) absl::StrAppend(&text, " ", border);
    return cut->parts > 1 ? absl::StrCat(text, " in ", cut->parts, " parts") : text;
  }

  std::vector<Move::Kind> Moves() const {
    std::vector<Move::Kind> kinds;
    for (const Node& node : part.graph.nodes) {
      if (node.op.Is(OperatorTraits::Kind::kMove)) kinds.push_back(node.move.kind);
    }
    return kinds;
  }

  Part part;
  CutAxis axis;
};

// Returns the first rank's part, once both ranks have found the whole graph's loss and gradients.
Partitioned OnTwoRanks(Model model, const Tensors& inputs, CutAxis axis, TensorPlan plan = {}) {
  model.tensor_plan = std::move(plan);
  const Tensors state = StateOf(model.graph);
  TileContext context = {.seed = 5, .step = 1, .rows = inputs[0].size(0)};
  const Evaluation whole = Evaluate(model.graph, inputs, state, context);
  std::vector<Part> parts;
  for (const int rank : {0, 1})
    parts.push_back(PartOfSlices(model, inputs, axis, 2, {rank, rank + 1}).value());

  OnMesh({{"slices", 2}}, [&, context](const Mesh& mesh) {
    const Part& part = parts[mesh.rank()];
    const auto own_slices = [&](const Tensors& wholes) {
      Tensors slices;
      for (size_t i = 0; i < wholes.size(); ++i) {
        const std::optional<Cut>& cut = part.cells.at(model.graph.state[i].value).cuts[axis];
        slices.push_back(!cut ? wholes[i]
                              : wholes[i]
                                    .unflatten(cut->dim, {cut->parts, -1})
                                    .slice(cut->dim + 1, cut->borders[mesh.rank()],
                                           cut->borders[mesh.rank() + 1])
                                    .flatten(cut->dim, cut->dim + 1));
      }
      return slices;
    };
    TileContext own = context;
    own.slices[axis] = {&mesh.world(), 2};
    const Evaluation result = Evaluate(part.graph, inputs, own_slices(state), own);
    ExpectClose(result.loss, whole.loss);
    const Tensors gradients = own_slices(whole.gradients);
    for (size_t i = 0; i < gradients.size(); ++i) {
      SCOPED_TRACE(model.graph.state[i].name);
      ExpectClose(result.gradients[i], gradients[i]);
    }
  });
  return {std::move(parts[0]), axis};
}

const TensorPlan kUpAndDown = {.column = {"up"}, .row = {"down"}};
const TensorPlan kUpOnly = {.column = {"up"}, .row = {}};

// Adds a layer that is not sharded, so that the result, of the shape [2, 3, 4], needs a gradient.
Term Trunk(Sketch& b) { return AddLinear(b, "trunk", b.FeedNormal({2, 3, 4}), 4, 4); }

// Returns a value of the shape [2, 4, height, 6] that needs a gradient, and is cut along dim 2.
Term Slabs(Sketch& b, int64_t height = 8) {
  return b.Call("aten::mul.Tensor",
                {b.FeedNormal({2, 4, height, 6}), b.Weight("scale", {4, 1, 1})});
}

TEST(PartitionTest, AColumnAndARowLayerNeedOneAllReduce) {
  Sketch b;
  const Term wide = b.Call("aten::gelu", {AddLinear(b, "up", Trunk(b), 4, 5)});
  const Term out = AddLinear(b, "down", Dropout(b, wide, 0.5), 5, 4);
  const Partitioned cut = OnTwoRanks(b.FinishOn(out), b.inputs, kTensorCut, kUpAndDown);
  EXPECT_EQ(cut.ShardingOf(wide), "dim 2: 0 3 5");
  EXPECT_EQ(cut.ShardingOf(out), "whole");
  EXPECT_THAT(cut.Moves(), ElementsAre(Move::kFanOut, Move::kReduce));
  EXPECT_THAT(cut.part.fallbacks, IsEmpty());
}

TEST(PartitionTest, ProductsWithTransposedWeightsAreShardedLikeLinearLayers) {
  Sketch b;
  const Term rows = b.Call("aten::flatten.using_ints", {Trunk(b), 0, 1});
  const Term weight = b.Weight("up.weight", {4, 6});
  const Term wide = b.Call("aten::addmm", {b.Weight("up.bias", {6}), rows, weight});
  const Term out = b.Call("aten::matmul", {wide, b.Weight("down.weight", {6, 4})});
  const Partitioned cut = OnTwoRanks(b.FinishOn(out), b.inputs, kTensorCut, kUpAndDown);
  EXPECT_EQ(cut.ShardingOf(weight), "dim 1: 0 3 6");
  EXPECT_EQ(cut.ShardingOf(wide), "dim 1: 0 3 6");
  EXPECT_THAT(cut.Moves(), ElementsAre(Move::kFanOut, Move::kReduce));
}

// Builds attention with heads of size 2 behind one projection for the query, the key and the value.
struct FusedAttention {
  explicit FusedAttention(int64_t heads) {
    fused = AddLinear(b, "up", Trunk(b), 4, 6 * heads);
    Terms qkv = b.CallForList(3, "aten::chunk", {fused, 3, -1});
    for (Term& part : qkv)
      part = b.Call("aten::transpose.int", {b.Call("aten::view", {part, Ints{2, 3, -1, 2}}), 1, 2});
    mixed = b.Call("lockstep::attention", {qkv[0], qkv[1], qkv[2], kNone, 0.25, true, kNone, false,
                                           Argument::kTraining, Argument::kRandomKey});
    const Term tokens = b.Call("aten::permute", {mixed, Ints{0, 2, 1, 3}});
    model = b.FinishOn(
        AddLinear(b, "down", b.Call("aten::reshape", {tokens, Ints{2, 3, -1}}), 2 * heads, 4));
  }

  Sketch b;
  Term fused, mixed;
  Model model;
};

TEST(PartitionTest, ShardingPassesThroughSplitsViewsAndAttentionByHeads) {
  const FusedAttention net(4);
  const Partitioned cut = OnTwoRanks(net.model, net.b.inputs, kTensorCut, kUpAndDown);
  EXPECT_EQ(cut.ShardingOf(net.fused), "dim 2: 0 4 8 in 3 parts");
  EXPECT_EQ(cut.ShardingOf(net.mixed), "dim 1: 0 2 4");
  EXPECT_THAT(cut.Moves(), ElementsAre(Move::kFanOut, Move::kReduce));
}

TEST(PartitionTest, ABatchedProductKeepsTheShardingOfItsBatchDims) {
  Sketch b;
  const Term wide = AddLinear(b, "up", Trunk(b), 4, 8);
  const Term heads =
      b.Call("aten::transpose.int", {b.Call("aten::unflatten.int", {wide, 2, Ints{4, 2}}), 1, 2});
  const Term scores = b.Call("aten::matmul", {heads, b.Call("aten::transpose.int", {heads, 2, 3})});
  const Term weights = b.Call("aten::softmax.int", {scores, -1});
  const Partitioned cut = OnTwoRanks(b.FinishOn(weights), b.inputs, kTensorCut, kUpOnly);
  EXPECT_EQ(cut.ShardingOf(weights), "dim 1: 0 2 4");
  EXPECT_THAT(cut.part.fallbacks, IsEmpty());
}

TEST(PartitionTest, ATiedVocabularyIsShardedAndItsLogitsAreNeverAllGathered) {
  Sketch b;
  const Term table = b.Weight("embedding.weight", {7, 4});
  b.Tie(table, "head.weight");
  const Term ids = b.FeedClasses({9}, 7);
  const Term hidden = b.Call("aten::embedding", {table, ids});
  const Term logits = b.Call("aten::linear", {hidden, table});
  const Model model = b.Finish(
      b.Call("aten::cross_entropy_loss", {logits, ids, kNone, int64_t{at::Reduction::Sum}, 5}));
  const Partitioned cut = OnTwoRanks(model, b.inputs, kTensorCut, {{"head"}, {"embedding"}});
  EXPECT_EQ(cut.ShardingOf(table), "dim 0: 0 4 7");
  EXPECT_EQ(cut.ShardingOf(logits), "dim 1: 0 4 7");
  // Only the slices' statistics are all-gathered.
  EXPECT_THAT(cut.Moves(), ElementsAre(Move::kReduce, Move::kFanOut, Move::kGather));
  EXPECT_THAT(cut.part.fallbacks, IsEmpty());
}

TEST(PartitionTest, ReductionsAlongTheShardedDimAreAllReducedAndOthersAreNot) {
  Sketch b;
  const Term wide = AddLinear(b, "up", Trunk(b), 4, 5);
  const Term across = b.Call("aten::sum.dim_IntList", {wide, Ints{1}});
  const Term along = b.Call("aten::mean.dim", {across, Ints{1}});
  const Term scaled = b.Call("aten::mul.Scalar", {along, b.Call("aten::sym_size.int", {wide, 2})});
  const Partitioned cut = OnTwoRanks(b.FinishOn(scaled), b.inputs, kTensorCut, kUpOnly);
  EXPECT_EQ(cut.ShardingOf(across), "dim 1: 0 3 5");
  EXPECT_EQ(cut.ShardingOf(along), "whole");
  EXPECT_THAT(cut.Moves(), ElementsAre(Move::kFanOut, Move::kReduce));
}

TEST(PartitionTest, AnOperatorWithNoRuleGetsItsArgumentAllGatheredAndIsReported) {
  Sketch b;
  const Term wide = AddLinear(b, "up", Trunk(b), 4, 5);
  b.BeginModule("gate");
  const Term gate = b.Call("aten::softmax.int", {wide, -1});
  const Partitioned cut =
      OnTwoRanks(b.FinishOn(AddLinear(b, "down", gate, 5, 4)), b.inputs, kTensorCut, kUpAndDown);
  EXPECT_THAT(cut.Moves(), ElementsAre(Move::kFanOut, Move::kGather, Move::kSplit, Move::kReduce));
  EXPECT_THAT(cut.part.fallbacks, ElementsAre("aten::softmax.int in gate"));
}

// Without a fan-out, each rank would keep only its own slice's term of the trunk's gradient.
TEST(PartitionTest, AGradientThroughAWriteInPlaceOrThroughComplexNumbersIsSummedOverTheSlices) {
  for (const bool is_written : {false, true}) {
    Sketch b;
    Term x = Trunk(b);
    if (is_written) {
      const Term padded = b.Call("aten::zeros", {Ints{2, 5, 4}, at::kDouble});
      b.Call("aten::copy_", {b.Call("aten::slice.Tensor", {padded, 1, 0, 3}), x});
      x = padded;
    } else {
      x = b.Call("aten::fft_irfft", {b.Call("aten::fft_rfft", {x})});
    }
    const Term out = AddLinear(b, "down", AddLinear(b, "up", x, 4, 6), 6, 4);
    EXPECT_THAT(OnTwoRanks(b.FinishOn(out), b.inputs, kTensorCut, kUpAndDown).Moves(),
                ElementsAre(Move::kFanOut, Move::kReduce));
  }
}

TEST(PartitionTest, AValueWithNoGradientNeedsNoFanOut) {
  Sketch b;
  const Term wide = AddLinear(b, "up", b.Call("aten::detach", {Trunk(b)}), 4, 6);
  EXPECT_THAT(OnTwoRanks(b.FinishOn(wide), b.inputs, kTensorCut, kUpOnly).Moves(),
              ElementsAre(Move::kReduce));
}

TEST(PartitionTest, RefusesATensorCutThatCannotWork) {
  const auto refusal = [](int64_t heads, int slices, TensorPlan plan) {
    FusedAttention net(heads);
    net.model.tensor_plan = std::move(plan);
    return PartOfSlices(net.model, net.b.inputs, kTensorCut, slices, {0, 1}).status();
  };
  ExpectRefusal(refusal(2, 2, {}), "needs a model.tensor_plan");
  ExpectRefusal(refusal(2, 3, kUpAndDown), "splits one of the 2 heads of aten::view");
  ExpectRefusal(refusal(2, 5, kUpAndDown), "leaves a slice of up.weight empty");
  ExpectRefusal(refusal(4, 2, {{"up"}, {"down"}, 3}),
                "splits one of the model's 3 key/value heads");
  ExpectRefusal(refusal(2, 2, {{"up"}, {"up"}}), "finds up.weight under both column and row");
  ExpectRefusal(refusal(2, 2, {{"up"}, {"dwon"}}), "embedding weight for dwon");
}

Term Convolve(Sketch& b, Term x, int64_t kernel, int64_t stride, int64_t padding) {
  return b.Call("aten::conv2d", {x, b.Weight("kernel", {3, 4, kernel, kernel}), kNone,
                                 Ints{stride, stride}, Ints{padding, padding}});
}

TEST(PartitionTest, WindowsExchangeHalosAndStridesShrinkTheSlabs) {
  const std::vector<std::function<Term(Sketch&, Term)>> windows = {
      [](Sketch& b, Term x) { return Convolve(b, x, 3, 2, 1); },
      [](Sketch& b, Term x) {
        const Term padded = b.Call("aten::pad", {x, Ints{1, 1, 1, 1}, std::string("circular")});
        return Convolve(b, padded, 3, 2, 0);
      },
      [](Sketch& b, Term x) {
        return b.Call("aten::max_pool2d", {x, Ints{3, 3}, Ints{2, 2}, Ints{1, 1}});
      },
      [](Sketch& b, Term x) {
        return b.Call("aten::avg_pool2d", {x, Ints{3, 3}, Ints{2, 2}, Ints{1, 1}});
      }};
  for (const auto& window : windows) {
    Sketch b;
    const Term y = window(b, Slabs(b));
    const Partitioned cut = OnTwoRanks(b.FinishOn(y), b.inputs, kSpatialCut);
    EXPECT_EQ(cut.ShardingOf(y), "dim 2: 0 2 4");
    EXPECT_THAT(cut.Moves(), testing::Contains(Move::kExtend).Times(1));
    EXPECT_THAT(cut.part.fallbacks, IsEmpty());
  }
}

TEST(PartitionTest, NormsPoolsAndLossesAddUpTheirStatisticsOverUnevenSlabs) {
  const std::vector<std::function<Term(Sketch&, Term)>> layers = {
      [](Sketch& b, Term x) { return AddBatchNorm(b, "norm", {x}, 4)[0]; },
      [](Sketch& b, Term x) {
        return b.Call("aten::group_norm", {x, 2, b.Weight("weight", {4}), b.Weight("bias", {4})});
      },
      [](Sketch& b, Term x) {
        return b.Call("aten::instance_norm",
                      {x, b.Weight("weight", {4}), kNone, kNone, kNone, true, 0.1, 1e-5, false});
      },
      [](Sketch& b, Term x) {
        return b.Call("aten::layer_norm", {x, Ints{7, 6}, b.Weight("weight", {7, 6})});
      },
      [](Sketch& b, Term x) { return b.Call("aten::adaptive_avg_pool2d", {x, Ints{1, 1}}); },
      [](Sketch& b, Term x) { return b.Call("aten::mse_loss", {x, b.FeedNormal({2, 4, 7, 6})}); },
      [](Sketch& b, Term x) {
        return b.Call("aten::cross_entropy_loss",
                      {x, b.FeedClasses({2, 7, 6}, 4), kNone, int64_t{at::Reduction::Sum}});
      }};
  for (const auto& layer : layers) {
    Sketch b;
    const Term y = layer(b, Slabs(b, 7));
    SCOPED_TRACE(Describe(b.graph().nodes.back()));
    const Partitioned cut = OnTwoRanks(b.FinishOn(y), b.inputs, kSpatialCut);
    EXPECT_THAT(cut.Moves(), testing::Not(testing::Contains(Move::kGather)));
  }
}

TEST(PartitionTest, RefusesASpatialCutThatCannotWork) {
  const auto refusal = [](int slabs, int64_t kernel, int64_t stride, int64_t padding) {
    Sketch b;
    const Model model = b.FinishOn(Convolve(b, Slabs(b), kernel, stride, padding));
    return PartOfSlices(model, b.inputs, kSpatialCut, slabs, {0, 1}).status();
  };
  ExpectRefusal(refusal(9, 3, 1, 1), "leaves a slab of input1 empty");
  ExpectRefusal(refusal(2, 3, 1, 0), "an odd kernel k with padding k/2");
  ExpectRefusal(refusal(3, 3, 2, 1), "leaves a slab of 3, which the stride 2");
  ExpectRefusal(refusal(8, 5, 1, 2), "narrower than the halo of 2");
}

}  // namespace
}  // namespace lockstep
