#include "worker/engine/graph/editor.h"

#include "tests/engine/graph/graphs.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/ops/operators.h"
#include "worker/engine/partition/partition.h"
#include "worker/engine/passes/passes.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

// The nodes are neg, which nothing reads, and dropout in one unit, and then dropout and sum.
struct TwoDropouts {
  TwoDropouts() {
    const Term x = b.Feed(at::ones({4, 64}, at::kDouble));
    b.Call("aten::neg", {x});
    first = Dropout(b, x, 0.5);
    b.BeginUnit("second");
    second = Dropout(b, first, 0.5);
    model = b.Finish(b.Call("aten::sum", {second}));
  }

  Evaluation Run(const Graph& graph) const {
    return Evaluate(graph, b.inputs, {}, {.seed = 7, .step = 3, .rows = 4});
  }
  at::Tensor FactorsAt(int64_t random_site) const {
    return Dropout(b.inputs[0], 0.5, true, false, RandomPlace(7, 3, 0, 4, {random_site}));
  }

  Sketch b;
  Term first, second;
  Model model;
};

// A pass that copies the input of each dropout twice.
void CopyBeforeDropouts(Graph& graph) {
  GraphEditor(graph).Rewrite([](int /*index*/, Node node, GraphEditor& editor) {
    for (int copy = 0; copy < 2 && node.op.traits().is_random; ++copy)
      node.arguments[0] = editor.Call("aten::clone", {node.arguments[0]});
    editor.Append(std::move(node));
  });
}

TEST(EditorTest, NodesKeepTheirUnitsAndRandomSitesWhateverIsInsertedOrRemoved) {
  TwoDropouts net;
  Graph& graph = net.model.graph;
  const auto expect_the_first_masks = [&] {
    const Evaluation result = net.Run(graph);
    EXPECT_TRUE(result[net.first].equal(net.FactorsAt(1)));
    EXPECT_TRUE(result[net.second].equal(net.FactorsAt(1).mul(net.FactorsAt(2))));
    const Part part = Partition(net.model, {}, {}, {TileRange{0, 1}, TileRange{0, 1}}).value();
    EXPECT_TRUE(net.Run(part.graph).loss.equal(result.loss));
  };
  EXPECT_THAT(UnitsOf(graph), ElementsAre("first[0,2)", "second[2,4)"));
  expect_the_first_masks();

  CopyBeforeDropouts(graph);
  EXPECT_THAT(UnitsOf(graph), ElementsAre("first[0,4)", "second[4,8)"));
  expect_the_first_masks();

  // The passes remove the node that nothing reads.
  ASSERT_TRUE(RunPasses(net.model).ok());
  EXPECT_THAT(UnitsOf(graph), ElementsAre("first[0,3)", "second[3,7)"));
  expect_the_first_masks();
}

TEST(EditorTest, ANewRandomNodeGetsASiteThatNoNodeHasHad) {
  TwoDropouts net;
  Graph& graph = net.model.graph;
  for (int round = 0; round < 2; ++round) {
    GraphEditor(graph).Rewrite([](int index, Node node, GraphEditor& editor) {
      if (index == 0) {
        editor.Call("lockstep::dropout", {node.arguments[0],
                                          Argument::Constant(0.5),
                                          {.kind = Argument::kTraining},
                                          Argument::Constant(false),
                                          {.kind = Argument::kRandomKey}});
      }
      editor.Append(std::move(node));
    });
  }
  std::vector<int64_t> sites;
  for (const int index : {0, 1, 3, 4}) sites.push_back(RandomSiteOf(graph, index));
  EXPECT_THAT(sites, ElementsAre(5, 4, 1, 2));
}

TEST(EditorTest, NodesThatStandInForAnotherTakeItsAttributesAndItsResult) {
  Sketch b;
  b.BeginModule("first.norm");
  const Term y = b.Call("aten::square", {b.LeaveAutocast(b.FeedNormal({3}))});
  Model model = b.FinishOn(y);
  model.graph.nodes[1].source = "model.py:12";
  model.graph.nodes[1].records_gradient = false;
  GraphEditor(model.graph).Rewrite([](int index, Node node, GraphEditor& editor) {
    if (index != 1) {
      editor.Append(std::move(node));
      return;
    }
    editor.Call("aten::mul.Tensor", {node.arguments[0], node.arguments[0]});
    editor.Yield(node.results[0]);
  });
  const Node& product = model.graph.nodes[1];
  EXPECT_EQ(Describe(product), "aten::mul.Tensor in first.norm (model.py:12)");
  EXPECT_FALSE(product.records_gradient);
  EXPECT_FALSE(product.follows_autocast);
  ExpectClose(Evaluate(model.graph, b.inputs)[y], b.inputs[0].square());
}

TEST(EditorTest, AUnitOutlivesItsLastNode) {
  TwoDropouts net;
  GraphEditor(net.model.graph).RemoveIf([](int index) { return index < 2; });
  EXPECT_THAT(UnitsOf(net.model.graph), ElementsAre("first[0,0)", "second[0,2)"));
}

TEST(EditorTest, AChangedCallHasTheNewOperatorsTraitsAndReadsWithinLists) {
  Node node = MakeNode("aten::relu", {Argument::Of(0)}).value();
  ReplaceCall(node, "aten::cat", {Argument::List({Argument::Of(0), Argument::Of(1)})});
  EXPECT_EQ(&node.op.traits(), &TraitsOf("aten::cat"));
  ReplaceReads(node, [](ValueId value) { return value + 10; });
  EXPECT_THAT(ValuesOf(node), ElementsAre(10, 11));
  EXPECT_ANY_THROW(ReplaceCall(node, "aten::relu", {}));
}

// Autograd is the judge, on the values as they are when the graph has run.
TEST(GradientReachTest, AgreesWithAutograd) {
  Sketch b;
  const Term x = b.FeedNormal({4, 4});
  const Term h = b.Call("aten::mm", {x, b.Weight("weight", {4, 4})});
  const Term filled = b.Call("aten::zeros_like", {x});
  b.Call("aten::copy_",
         {b.Call("aten::select.int", {filled, 0, 0}), b.Call("aten::select.int", {h, 0, 0})});
  b.Call("aten::cos", {filled});
  b.Call("aten::fft_irfft", {b.Call("aten::fft_rfft", {h})});
  b.Call("aten::cos", {b.Call("aten::detach", {h})});
  b.Call("aten::mul.Tensor", {x, b.Call("aten::argmax", {h})});
  b.Call("aten::mul.Scalar", {x, b.Call("aten::sym_size.int", {h, 0})});
  b.Call("aten::mul.Scalar", {x, b.Call("aten::item", {b.Call("aten::sum", {h})})});
  b.Call("aten::cos", {b.Call("lockstep::watch", {x})});
  const Term unrecorded = b.Call("aten::exp", {h});
  Model model = b.FinishOn(h);
  for (Node& node : model.graph.nodes) node.records_gradient = node.results[0] != unrecorded.id;

  const Values values = Evaluate(model.graph, b.inputs).values;
  GradientReach reach(model.graph);
  for (const Node& node : model.graph.nodes) reach.Visit(node, values);
  for (const Node& node : model.graph.nodes) {
    const c10::IValue& result = values[node.results[0]];
    EXPECT_EQ(reach.Reaches(node.results[0]),
              result.isTensor() && result.toTensor().requires_grad())
        << Describe(node);
  }
}

}  // namespace
}  // namespace lockstep
