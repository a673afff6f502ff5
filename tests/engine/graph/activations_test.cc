#include "worker/engine/plan/activations.h"

#include "tests/engine/graph/graphs.h"

namespace lockstep {
namespace {

constexpr int64_t kLossBytes = 8;
constexpr int64_t kHiddenBytes = 4 * 8 * 8;

// Estimates what sum(middle(linear(x))) keeps for its backward. The hidden value is 4 × 8 in fp64.
int64_t KeptBytes(const std::function<Term(Sketch&, Term)>& middle) {
  Sketch b;
  const Term hidden = AddLinear(b, "linear", b.FeedNormal({4, 8}), 8, 8);
  const Model model = b.Finish(b.Call("aten::sum", {middle(b, hidden)}));
  const Values shapes = Evaluate(model.graph, b.inputs).values;
  return EstimateActivations(model.graph, Flow(model.graph), shapes, false)[0].kept;
}

TEST(ActivationsTest, ADropoutKeepsAMaskOnlyIfItDraws) {
  const auto kept = [](double p, const Operand& train) {
    return KeptBytes([&](Sketch& b, Term x) {
      return b.Call("lockstep::dropout", {x, p, train, false, Argument::kRandomKey});
    });
  };
  EXPECT_EQ(kept(0.5, Argument::kTraining), kLossBytes + kHiddenBytes);
  EXPECT_EQ(kept(0, Argument::kTraining), kLossBytes);
  EXPECT_EQ(kept(0.5, false), kLossBytes);
}

TEST(ActivationsTest, NothingIsKeptWhereNoGradientPasses) {
  EXPECT_EQ(KeptBytes([](Sketch& b, Term x) { return b.Call("aten::tanh", {x}); }),
            kLossBytes + kHiddenBytes);
  EXPECT_EQ(KeptBytes([](Sketch& b, Term x) {
              return b.Call("aten::add.Tensor",
                            {x, b.Call("aten::tanh", {b.Call("aten::detach", {x})})});
            }),
            kLossBytes);
}

}  // namespace
}  // namespace lockstep
