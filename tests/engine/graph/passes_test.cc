#include "worker/engine/passes/passes.h"

#include <ATen/core/Reduction.h>

#include "tests/engine/graph/graphs.h"
#include "worker/engine/archive/admit.h"

namespace lockstep {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;

// Makes a model look as the importer leaves one: it has no units, and has the shapes of its inputs
// and of its nodes' results on record.
Model AsImported(Model model, const Tensors& inputs) {
  const Values values = Evaluate(model.graph, inputs).values;
  for (ValueId value = 0; value < model.graph.values; ++value) {
    if (!values[value].isTensor() ||
        std::ranges::count(model.graph.state, value, &State::value) > 0)
      continue;
    const at::Tensor& tensor = values[value].toTensor();
    RecordedShapes::Shape shape = {tensor.scalar_type(), {}, tensor.strides().vec()};
    for (const int64_t size : tensor.sizes()) shape.dims.push_back({size});
    model.recorded_shapes.Record(value, shape);
  }
  model.graph.units.clear();
  return model;
}

// Imports the model and runs the passes, which must change neither its loss nor its gradients.
Model AfterPasses(const Model& before, const Tensors& inputs) {
  Model after = AsImported(before, inputs);
  const absl::Status status = RunPasses(after);
  EXPECT_TRUE(status.ok()) << status;
  const Evaluation wanted = Evaluate(before.graph, inputs);
  const Evaluation got = Evaluate(after.graph, inputs);
  ExpectClose(got.loss, wanted.loss);
  for (size_t i = 0; i < wanted.gradients.size(); ++i)
    ExpectClose(got.gradients[i], wanted.gradients[i]);
  return after;
}

std::vector<std::string> OurOperatorsOf(const Model& model) {
  std::vector<std::string> names = OperatorsOf(model.graph);
  std::erase_if(names, [](const std::string& name) { return name.starts_with("aten::"); });
  return names;
}

// Adds a linear layer on an input of the shape [6, 6], so that a gradient passes what follows.
Term Hidden(Sketch& b) { return AddLinear(b, "hidden", b.FeedNormal({6, 6}), 6, 6); }

struct NormPattern {
  double exponent = 2;
  int64_t dim = -1;
  bool keeps_dim = true;
  double alpha = 1;
  Ints weight_shape = {6};
  bool squares_another = false;
};

Model SpeltOutNorm(Sketch& b, const NormPattern& pattern) {
  const Term x = Hidden(b);
  const Term base = pattern.squares_another ? b.Call("aten::cos", {x}) : x;
  const Term square = b.Call("aten::pow.Tensor_Scalar",
                             {b.Call("aten::to.dtype", {base, at::kDouble}), pattern.exponent});
  const Term mean = b.Call("aten::mean.dim", {square, Ints{pattern.dim}, pattern.keeps_dim});
  const Term root = b.Call("aten::rsqrt", {b.Call("aten::add.Tensor", {mean, 0.1, pattern.alpha})});
  const Term normed = b.Call("aten::mul.Tensor", {x, root});
  return b.FinishOn(b.Call("aten::mul.Tensor", {b.Weight("norm", pattern.weight_shape), normed}));
}

TEST(FuseTest, ASpeltOutRmsNormBecomesOneNode) {
  for (const int64_t dim : {-1, 1}) {
    Sketch b;
    EXPECT_THAT(OperatorsOf(AfterPasses(SpeltOutNorm(b, {.dim = dim}), b.inputs).graph),
                ElementsAre("aten::linear", "lockstep::rms_norm", "aten::sin", "aten::sum"));
  }
}

TEST(FuseTest, WhatOnlyResemblesAnRmsNormStays) {
  for (const NormPattern& pattern : {NormPattern{.exponent = 4},
                                     {.dim = 0},
                                     {.keeps_dim = false},
                                     {.alpha = 2},
                                     {.weight_shape = {1}},
                                     {.squares_another = true}}) {
    Sketch b;
    EXPECT_THAT(OurOperatorsOf(AfterPasses(SpeltOutNorm(b, pattern), b.inputs)), IsEmpty());
  }
}

TEST(FuseTest, AStockRmsNormIsFusedOnlyOverTheLastDimWithAGivenEpsilon) {
  const auto fuses = [](const Ints& shape, const c10::IValue& epsilon) {
    Sketch b;
    const Term x = Hidden(b);
    const Model model =
        b.FinishOn(b.Call("aten::rms_norm", {x, shape, b.Weight("norm", shape), epsilon}));
    return !OurOperatorsOf(AfterPasses(model, b.inputs)).empty();
  };
  EXPECT_TRUE(fuses({6}, 0.1));
  EXPECT_FALSE(fuses({6, 6}, 0.1));
  EXPECT_FALSE(fuses({6}, kNone));
}

TEST(FuseTest, AGatedSiluIsFusedUnlessItsGateIsOverwrittenMeanwhile) {
  for (const bool is_overwritten : {false, true}) {
    Sketch b;
    const Term up = Hidden(b);
    const Term gate = b.Call("aten::cos", {b.FeedNormal({6, 6})});
    const Term opened = b.Call("aten::silu", {gate});
    const Term other = b.Call(is_overwritten ? "aten::add_.Scalar" : "aten::add.Scalar", {gate, 1});
    const Term product = b.Call("aten::mul.Tensor", {up, opened});
    const Model model = b.FinishOn(b.Call("aten::add.Tensor", {product, other}));
    EXPECT_EQ(OurOperatorsOf(AfterPasses(model, b.inputs)),
              std::vector<std::string>(is_overwritten ? 0 : 1, "lockstep::swiglu"));
  }
}

// Two of the six targets are ignored.
Term CrossEntropy(Sketch& b, const Operand& weights = kNone, double smoothing = 0) {
  const Term logits = Hidden(b);
  const Term targets = b.FeedClasses({6}, 6);
  b.inputs.back().narrow(0, 1, 2).fill_(kIgnoredLabel);
  return b.Call("aten::cross_entropy_loss",
                {logits, targets, weights, int64_t{at::Reduction::Mean}, kIgnoredLabel, smoothing});
}

TEST(MeanLossTest, AMultipleOfAMeanCrossEntropyBecomesAFusedSumWithACount) {
  Sketch b;
  const Model model =
      AfterPasses(b.Finish(b.Call("aten::div.Scalar", {CrossEntropy(b), 3})), b.inputs);
  EXPECT_EQ(model.cut_dependence, "");
  EXPECT_THAT(OurOperatorsOf(model), ElementsAre("lockstep::cross_entropy_loss"));
  EXPECT_EQ(Evaluate(model.graph, b.inputs)[{model.graph.count.value()}].item<int>(), 4);
}

TEST(MeanLossTest, ClassWeightsAndSmoothingAreCountedButNotFused) {
  for (const bool has_weights : {false, true}) {
    Sketch b;
    const Term weights = b.Call("aten::exp", {b.Constant("weights", Normal({6}, 0))});
    const Model model = AfterPasses(
        b.Finish(has_weights ? CrossEntropy(b, weights) : CrossEntropy(b, kNone, 0.1)), b.inputs);
    EXPECT_TRUE(model.graph.count);
    EXPECT_THAT(OurOperatorsOf(model), IsEmpty());
  }
}

TEST(MeanLossTest, AMeanOverElementsNeedsNoCount) {
  Sketch b;
  const Term x = Hidden(b);
  const Model model =
      AfterPasses(b.Finish(b.Call("aten::mse_loss", {x, b.FeedNormal({6, 6})})), b.inputs);
  EXPECT_FALSE(model.graph.count);
  EXPECT_EQ(model.cut_dependence, "");
}

TEST(MeanLossTest, ACrossEntropyAmongOtherTermsDividesByATotalOfItsOwn) {
  Sketch b;
  const Term other = b.Call("aten::mean", {b.Call("aten::sin", {b.Weight("other", {2})})});
  const Model model =
      AfterPasses(b.Finish(b.Call("aten::add.Tensor", {CrossEntropy(b), other})), b.inputs);
  EXPECT_EQ(model.cut_dependence, "");
  EXPECT_FALSE(model.graph.count);
  ASSERT_EQ(model.graph.totals.size(), 1);
  EXPECT_EQ(Evaluate(model.graph, b.inputs)[{model.graph.totals[0]}].item<int>(), 4);
  EXPECT_THAT(OurOperatorsOf(model), Contains("lockstep::cross_entropy_loss"));
}

TEST(MeanLossTest, ALossThatDoesNotAddUpIsLeftAsItIsAndMarked) {
  const std::vector<std::function<Term(Sketch&)>> losses = {
      [](Sketch& b) { return b.Call("aten::sqrt", {CrossEntropy(b)}); },
      [](Sketch& b) { return b.Call("aten::div.Tensor", {1.0, CrossEntropy(b)}); },
      [](Sketch& b) {
        const Term loss = CrossEntropy(b);
        return b.Call("aten::mul.Tensor", {loss, loss});
      },
      // The count would depend on the parameters.
      [](Sketch& b) {
        const Term logits = Hidden(b);
        return b.Call("aten::cross_entropy_loss", {logits, b.Call("aten::argmin", {logits, 1})});
      }};
  for (const auto& loss : losses) {
    Sketch b;
    const Model before = b.Finish(loss(b));
    const Model after = AfterPasses(before, b.inputs);
    EXPECT_NE(after.cut_dependence, "");
    EXPECT_FALSE(after.graph.count);
    EXPECT_EQ(OperatorsOf(after.graph), OperatorsOf(before.graph));
  }
}

TEST(PassesTest, AnImportedLossMustDependOnTheParameters) {
  Sketch b;
  Hidden(b);
  Model model = AsImported(b.FinishOn(b.FeedNormal({6})), b.inputs);
  ExpectRefusal(RunPasses(model), "first output must be the loss");
}

// A pointwise kernel gives its result the strides of its argument, so an input with other strides
// acts like the kernel of another device.
TEST(LayoutsTest, ViewsWorkWhateverStridesAKernelGives) {
  for (const bool writes_through : {false, true}) {
    Sketch b;
    const Term base = b.Call("aten::add.Tensor", {b.FeedNormal({4, 6}), b.Weight("bias", {6})});
    const Term flat = b.Call("aten::view", {base, Ints{24}});
    if (writes_through) b.Call("aten::mul_.Scalar", {flat, 2});
    const Model before = b.FinishOn(writes_through ? base : flat);
    const Model after = AfterPasses(before, b.inputs);
    EXPECT_THAT(OperatorsOf(after.graph),
                Contains(writes_through ? "lockstep::in_order" : "aten::reshape"));

    const Tensors by_columns = {b.inputs[0].t().contiguous().t()};
    EXPECT_ANY_THROW(Evaluate(before.graph, by_columns));
    ExpectClose(Evaluate(after.graph, by_columns).loss, Evaluate(before.graph, b.inputs).loss);
  }
}

TEST(DeadNodesTest, WritesToBuffersAssertionsAndNamedOutputsStay) {
  Sketch b;
  const Term x = Hidden(b);
  b.Call("aten::exp", {b.Call("aten::neg", {x})});
  b.Call("aten::add_.Scalar", {b.Buffer("calls", {}, at::kLong, 0.0), 1});
  b.CallForList(0, "aten::_assert_async", {b.Call("aten::any", {x})});
  b.AddOutput("side", b.Call("aten::tanh", {x}));
  EXPECT_THAT(OperatorsOf(AfterPasses(b.FinishOn(x), b.inputs).graph),
              ElementsAre("aten::linear", "aten::add_", "aten::any", "aten::_assert_async",
                          "aten::tanh", "aten::sin", "aten::sum"));
}

TEST(WrittenBuffersTest, ABufferThatIsWrittenThroughAViewIsFound) {
  Sketch b;
  const Term written = b.Constant("written", Normal({2, 6}, 0));
  const Term read = b.Constant("read", Normal({6}, 0));
  b.Call("aten::add_.Tensor", {b.Call("aten::select.int", {written, 0, 1}), read});
  const Model model = AfterPasses(b.FinishOn(Hidden(b)), b.inputs);
  EXPECT_EQ(model.graph.state[0].role, State::kWritten);
  EXPECT_EQ(model.graph.state[1].role, State::kConstant);
}

TEST(WrittenBuffersTest, AParametersMemoryIsNeitherWrittenNorAddressed) {
  for (const bool writes : {false, true}) {
    Sketch b;
    const Term view = b.Call("aten::t", {b.Weight("weight", {2, 2})});
    Model model = b.FinishOn(writes ? b.Call("aten::zero_", {view})
                                    : b.Call("aten::as_strided", {view, Ints{2}, Ints{3}}));
    ExpectRefusal(RunPasses(model),
                  writes ? "writes to the parameter weight" : "addresses a parameter's storage");
  }
}

TEST(InputBoundsTest, IdsAndTargetsAreBoundedThroughViewsButNotThroughArithmetic) {
  Sketch b;
  const Term table = b.Weight("table", {9, 5});
  const Term ids = b.Call("aten::reshape", {b.FeedClasses({2, 3}, 4), Ints{6}});
  const Term shifted = b.Call("aten::add.Scalar", {b.FeedClasses({6}, 4), 1});
  const Term logits = b.Call("aten::add.Tensor", {b.Call("aten::embedding", {table, ids}),
                                                  b.Call("aten::embedding", {table, shifted})});
  const Model model = AfterPasses(
      b.Finish(b.Call("aten::cross_entropy_loss", {logits, b.FeedClasses({6}, 4)})), b.inputs);
  const std::vector<Input>& inputs = model.graph.inputs;
  EXPECT_EQ(inputs[0].elements, (Bounds{0, 8}));
  EXPECT_EQ(inputs[1].elements, Bounds());
  EXPECT_EQ(inputs[2].elements, (Bounds{0, 4}));
  EXPECT_FALSE(inputs[0].is_label);
  EXPECT_TRUE(inputs[2].is_label);
}

TEST(UnitsTest, NumberedModulesBecomeUnitsAndAFinalWriteAcrossABoundaryGoesToACopy) {
  Sketch b;
  Term x = Hidden(b);
  for (const std::string block : {"blocks.0", "blocks.1"}) {
    b.BeginModule(block + ".tanh");
    const Term branch = AddLinear(b, block + ".linear", b.Call("aten::tanh", {x}), 6, 6);
    x = b.Call("aten::add_.Tensor", {x, branch});
  }
  const Model model = AfterPasses(b.FinishOn(x), b.inputs);
  EXPECT_THAT(UnitsOf(model.graph), ElementsAre("hidden[0,1)", "blocks.0[1,5)", "blocks.1[5,11)"));
  EXPECT_THAT(OperatorsOf(model.graph), Contains("aten::clone").Times(2));
}

TEST(UnitsTest, NoBoundaryFallsBetweenAValueAndAWriteThroughItsAlias) {
  Sketch b;
  const Term x = Hidden(b);
  const Term branch = AddLinear(b, "blocks.0", b.FeedNormal({6}), 6, 6);
  b.Call("aten::add_.Tensor", {b.Call("aten::select.int", {x, 0, 0}), branch});
  const Model model = AfterPasses(b.FinishOn(AddLinear(b, "blocks.1", x, 6, 6)), b.inputs);
  EXPECT_THAT(UnitsOf(model.graph), ElementsAre("hidden[0,4)", "blocks.1[4,7)"));
}

// Admits the nodes of a model one by one, as the reader of an archive does.
absl::StatusOr<Model> Admitted(Model model) {
  model.graph.units.clear();
  model.graph.random_sites = 0;
  for (Node& node : std::exchange(model.graph.nodes, {})) {
    if (absl::Status status = Admit(std::move(node), model.graph); !status.ok()) return status;
  }
  return model;
}

TEST(AdmitTest, DropoutDrawsFromTheJobsStreamAndFollowsTheMode) {
  for (const char* op : {"aten::dropout", "aten::dropout_"}) {
    Sketch b;
    const Term y = b.Call(op, {b.Feed(at::ones({100, 100}, at::kDouble)), 0.25, true});
    const Graph graph = Admitted(b.FinishOn(y)).value().graph;
    const at::Tensor dropped = Evaluate(graph, b.inputs, {}, {.seed = 1})[y];
    // The bound is over four standard deviations.
    EXPECT_NEAR(dropped.eq(0).sum().item<int>(), 2500, 180);
    EXPECT_NEAR(dropped.max().item<double>(), 1 / 0.75, 1e-12);
    EXPECT_TRUE(Evaluate(graph, b.inputs, {}, {.seed = 1})[y].equal(dropped));
    EXPECT_TRUE(Evaluate(graph, b.inputs, {}, {.training = false})[y].equal(b.inputs[0]));
  }
}

TEST(AdmitTest, StockAttentionBecomesOursWithTheSameGradients) {
  Sketch b;
  const Term x = b.Weight("x", {2, 3, 5, 4});
  const Model stock =
      b.FinishOn(b.Call("aten::scaled_dot_product_attention", {x, x, x, kNone, 0.0, true}));
  const Model ours = Admitted(stock).value();
  EXPECT_THAT(OurOperatorsOf(ours), ElementsAre("lockstep::attention"));
  ExpectClose(Evaluate(ours.graph, {}).gradients[0], Evaluate(stock.graph, {}).gradients[0]);
}

TEST(AdmitTest, RefusesWhatDrawsOtherRandomNumbersOrReachesOutside) {
  const auto admit = [](std::string_view op, std::vector<Operand> more) {
    Sketch b;
    more.insert(more.begin(), b.FeedNormal({4}));
    return Admitted(b.FinishOn(b.Call(op, more))).status();
  };
  ExpectRefusal(admit("aten::alpha_dropout", {0.5, true}),
                "aten::alpha_dropout in first draws random numbers");
  EXPECT_TRUE(admit("aten::alpha_dropout", {0.0, true}).ok());
  EXPECT_TRUE(admit("aten::alpha_dropout", {0.5, false}).ok());
  ExpectRefusal(admit("aten::poisson", {}), "draws random numbers");
  ExpectRefusal(admit("aten::resize_", {Ints{9}}), "reaches outside");
  ExpectRefusal(admit("aten::set_", {}), "reaches outside");
}

// Released archives have trained with these sites, so they must not change.
TEST(PassesTest, AnImportedNodesRandomSiteIsItsIndexAfterThePasses) {
  Sketch b;
  const Term x = Hidden(b);
  b.Call("aten::neg", {x});
  Model model =
      AsImported(Admitted(b.FinishOn(b.Call("aten::dropout", {x, 0.5, true}))).value(), b.inputs);
  ASSERT_TRUE(RunPasses(model).ok());
  EXPECT_THAT(OperatorsOf(model.graph), Not(Contains("aten::neg")));
  GraphEditor(model.graph).RemoveIf([](int index) { return index == 0; });
  EXPECT_EQ(RandomSiteOf(model.graph, 0), 1);
}

}  // namespace
}  // namespace lockstep
