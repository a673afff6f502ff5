#include "worker/engine/ops/dims.h"

#include "tests/engine/graph/graphs.h"

namespace lockstep {
namespace {

TEST(DimsTest, PermutedDimAgreesWithTheKernels) {
  const Ints shape = {2, 3, 4, 5};
  const std::vector<std::pair<const char*, std::vector<Operand>>> calls = {
      {"aten::permute", {Ints{2, -1, 0, 1}}},
      {"aten::transpose.int", {-1, 1}},
      {"aten::swapaxes", {0, 2}},
      {"aten::movedim.int", {0, -2}},
      {"aten::movedim.intlist", {Ints{3, 0}, Ints{0, 2}}},
      {"aten::mT", {}}};
  for (auto [op, operands] : calls) {
    Sketch b;
    operands.insert(operands.begin(), b.FeedNormal(shape));
    const Term permuted = b.Call(op, operands);
    const Graph graph = b.FinishOn(permuted).graph;
    const at::Tensor result = Evaluate(graph, b.inputs)[permuted];
    for (int64_t dim = 0; dim < 4; ++dim)
      EXPECT_EQ(result.size(PermutedDim(graph.nodes[0], 4, dim)), shape[dim]) << op;
  }
}

}  // namespace
}  // namespace lockstep
