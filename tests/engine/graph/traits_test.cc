#include "worker/engine/ops/traits.h"

#include <fnmatch.h>

#include <set>

#include "tests/engine/graph/graphs.h"
#include "worker/engine/graph/gpu_limits.h"
#include "worker/engine/graph/shapes.h"

namespace lockstep {
namespace {

std::vector<OperatorWithTraits> AllOperators() {
  std::vector<OperatorWithTraits> all;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (const auto handle = c10::Dispatcher::singleton().findSchema(name))
      all.emplace_back(*handle);
  }
  return all;
}

TEST(TraitsTest, EveryNameIsListedOnceAndReachesAnOperatorOfTheDispatcher) {
  std::set<std::string> known;
  for (const OperatorWithTraits& op : AllOperators()) known.insert(op.schema().name());
  std::set<std::string_view> seen;
  for (const std::string_view listed : NamesWithTraits()) {
    EXPECT_TRUE(seen.insert(listed).second) << listed << " has two rows";
    const std::string pattern(listed);
    EXPECT_TRUE(std::ranges::any_of(
        known,
        [&](const std::string& name) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; }))
        << "the dispatcher has no " << listed;
  }
  EXPECT_GT(seen.size(), 200);
}

TEST(TraitsTest, RowsAgreeWithSchemasAndWithCudasAutocast) {
  for (const OperatorWithTraits& op : AllOperators()) {
    const c10::FunctionSchema& schema = op.schema();
    const OperatorTraits& traits = op.traits();
    SCOPED_TRACE(c10::toString(schema.operator_name()));
    EXPECT_EQ(traits.is_random, schema.name().starts_with("lockstep::") &&
                                    schema.argumentIndexWithName("place").has_value());
    if (traits.is_random && !traits.dropout_argument.empty()) {
      EXPECT_TRUE(schema.argumentIndexWithName(traits.dropout_argument));
    }
    if (traits.weight) {
      EXPECT_THAT(schema.arguments().at(traits.weight->argument).name(),
                  testing::AnyOf("weight", "mat2", "other"));
    }
    if (!traits.copying_form.empty()) {
      EXPECT_TRUE(c10::Dispatcher::singleton().findSchema({std::string(traits.copying_form), ""}));
    }
    // Our own operators have no kernel for autocast. Call narrows their arguments.
    if (traits.autocast == OperatorTraits::Autocast::kNarrowsArguments && !schema.is_mutable() &&
        schema.overload_name().empty() && !schema.name().starts_with("lockstep::")) {
      EXPECT_TRUE(op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA));
    }
  }
}

// An archive with core operators has aten::convolution, for which the CPU's autocast has no policy.
TEST(TraitsTest, TheGeneralConvolutionNarrowsItsArgumentsAsConv2dDoes) {
  const auto run = [](bool is_general) {
    Builder b(at::kFloat);
    b.BeginUnit("all");
    std::vector<Operand> operands = {b.Parameter("input", {1, 2, 4, 4}, 0.0),
                                     b.Parameter("weight", {3, 2, 3, 3}, 0.0),
                                     b.Parameter("bias", {3}, 0.0),
                                     Ints{1, 1},
                                     Ints{0, 0},
                                     Ints{1, 1}};
    if (is_general) operands.insert(operands.end(), {false, Ints{0, 0}, 1});
    const Term y = b.Call(is_general ? "aten::convolution" : "aten::conv2d", operands);
    const Graph graph = b.Finish(b.Call("aten::sum", {y})).graph;
    return Evaluate(graph, {}, StateOf(graph), {.autocast = at::kBFloat16});
  };
  const Evaluation general = run(true);
  const Evaluation stock = run(false);
  EXPECT_EQ(general.loss.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(general.loss.equal(stock.loss));
  EXPECT_TRUE(std::ranges::equal(general.gradients, stock.gradients, &at::Tensor::equal));
}

TEST(TraitsTest, AnExactNameWinsOverTheFunctionalFormAndThatOverAPattern) {
  EXPECT_EQ(&TraitsOf("aten::relu_"), &TraitsOf("aten::relu"));
  EXPECT_TRUE(TraitsOf("aten::resize_").reaches_outside);
  EXPECT_FALSE(TraitsOf("aten::resize").reaches_outside);
  EXPECT_EQ(TraitsOf("aten::batch_norm").decomposition, OperatorTraits::Decomposition::kBatchNorm);
  EXPECT_EQ(TraitsOf("aten::native_batch_norm").kind, OperatorTraits::Kind::kBatchNorm);
  EXPECT_EQ(TraitsOf("aten::native_batch_norm").decomposition,
            OperatorTraits::Decomposition::kNone);
  EXPECT_EQ(TraitsOf("other::linear").kind, OperatorTraits::Kind::kOther);
}

// The kernel itself is the judge: it draws if its result depends on the seed.
TEST(TraitsTest, ADropoutDrawsExactlyWhenItsResultDependsOnTheSeed) {
  for (const bool is_attention : {false, true}) {
    for (const double p : {0.0, 0.5}) {
      for (const Operand& train : {Operand(false), Operand(Argument::kTraining)}) {
        Sketch b;
        const Term x = b.FeedNormal({1, 2, 8, 4});
        const Model model = b.FinishOn(
            is_attention ? b.Call("lockstep::attention", {x, x, x, kNone, p, false, kNone, false,
                                                          train, Argument::kRandomKey})
                         : b.Call("lockstep::dropout", {x, p, train, false, Argument::kRandomKey}));
        const auto loss = [&](uint64_t seed) {
          return Evaluate(model.graph, b.inputs, {}, {.seed = seed}).loss.item<double>();
        };
        EXPECT_EQ(DrawsInTraining(model.graph.nodes[0]), loss(1) != loss(2));
      }
    }
  }
}

TEST(TraitsTest, InferredShapesAreThoseThatTheKernelsGive) {
  Sketch b;
  const Term image = b.FeedNormal({2, 4, 9, 8});
  const Term ids = b.FeedClasses({2}, 4);
  const Term channels = b.Weight("channels", {4});
  b.Call("aten::conv2d",
         {image, b.Weight("kernel", {6, 2, 3, 3}), kNone, Ints{2, 1}, Ints{1, 0}, Ints{1, 1}, 2});
  b.Call("aten::max_pool2d", {image, Ints{2, 3}});
  b.Call("aten::avg_pool2d", {image, Ints{3, 3}, Ints{2, 2}, Ints{1, 1}});
  b.Call("aten::group_norm", {image, 2, channels, channels});
  b.Call("aten::mse_loss", {image, image});
  b.Call("aten::ones_like", {ids}, {{"dtype", Argument::Constant(at::kDouble)}});
  // The values' heads are wider than the queries'.
  b.Call("lockstep::attention", {image, image, b.FeedNormal({2, 4, 9, 5}), kNone, 0.0, true, kNone,
                                 false, Argument::kTraining, Argument::kRandomKey});
  const Term logits = b.Call("aten::embedding", {b.Weight("table", {4, 7}), ids});
  const Model model = b.Finish(b.Call("aten::cross_entropy_loss", {logits, ids}));

  Tensors metas;
  for (const at::Tensor& input : b.inputs)
    metas.push_back(Meta(input.sizes(), input.scalar_type()));
  const Values inferred = model.ShapesFor(metas);
  const Evaluation real = Evaluate(model.graph, b.inputs);
  for (const Node& node : model.graph.nodes) {
    const at::Tensor& shape = inferred[node.results[0]].toTensor();
    EXPECT_EQ(shape.sizes(), real[{node.results[0]}].sizes()) << Describe(node);
    EXPECT_EQ(shape.scalar_type(), at::kDouble) << Describe(node);
  }
}

TEST(GpuLimitsTest, AVaryingBackwardCountsOnlyWhereAGradientPasses) {
  for (const bool is_detached : {false, true}) {
    Sketch b;
    const Term weight = b.Weight("weight", {6});
    const Term source = is_detached ? b.Call("aten::detach", {weight}) : weight;
    const Model model = b.FinishOn(b.Call("aten::take", {source, b.FeedClasses({3}, 6)}));
    EXPECT_EQ(WhyNotOnGpu(model.graph), is_detached ? "" : "the gradient of aten::take in first");
  }
}

TEST(GpuLimitsTest, ACudaGraphIsRefusedForWhatMakesTheHostWait) {
  const auto why_not = [](std::string_view op, bool takes_index, at::ScalarType index_dtype) {
    Sketch b;
    std::vector<Operand> operands = {b.FeedNormal({2, 2})};
    const Term index = b.Feed(at::ones({2}, index_dtype));
    if (takes_index) operands.emplace_back(std::vector{index});
    const Model model = b.Finish(b.Call(op, operands));
    Values shapes(model.graph.values);
    shapes[index.id] = b.inputs[1];
    return WhyNoCudaGraph(model.graph, shapes);
  };
  const auto waits = testing::EndsWith("makes the host wait for the device");
  EXPECT_THAT(why_not("aten::index.Tensor", true, at::kBool), waits);
  EXPECT_EQ(why_not("aten::index.Tensor", true, at::kLong), "");
  EXPECT_THAT(why_not("aten::nonzero", false, at::kLong), waits);
  EXPECT_THAT(why_not("aten::linalg_inv", false, at::kLong), waits);
  EXPECT_EQ(why_not("aten::linalg_vector_norm", false, at::kLong), "");
}

}  // namespace
}  // namespace lockstep
