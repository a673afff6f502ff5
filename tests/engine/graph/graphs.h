// Builds small graphs in fp64, and runs them with eager autograd.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "worker/engine/models/modules.h"

namespace lockstep {

using Tensors = std::vector<at::Tensor>;

inline const c10::IValue kNone;

inline at::Tensor Normal(at::IntArrayRef shape, uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed + 1), at::kDouble);
}

// A builder that keeps an example of each input. Its first unit has begun.
struct Sketch : Builder {
  Sketch() : Builder(at::kDouble) { BeginUnit("first"); }

  Term Feed(const at::Tensor& example) {
    inputs.push_back(example);
    return AddInput({.name = "input" + std::to_string(inputs.size()),
                     .dtype = example.scalar_type(),
                     .shape = std::vector<Bounds>(example.dim())});
  }
  Term FeedNormal(const Ints& shape) { return Feed(Normal(shape, 100 + inputs.size())); }
  // Feeds the integers 0, 1, ..., classes - 1, 0, 1, ...
  Term FeedClasses(const Ints& shape, int64_t classes) {
    const at::Tensor ones = at::ones(shape, at::kLong);
    return Feed(ones.view(-1).cumsum(0).sub(1).remainder(classes).view(shape));
  }
  Term Weight(const std::string& name, const Ints& shape) { return Parameter(name, shape, 0.0); }

  // Ends in a loss to which every element of `x` matters in a different way.
  Model FinishOn(Term x) { return Finish(Call("aten::sum", {Call("aten::sin", {x})})); }

  Tensors inputs;
};

// Returns the values that the tests give to a graph's state. They depend on the index alone.
inline Tensors StateOf(const Graph& graph) {
  Tensors tensors;
  for (const State& state : graph.state)
    tensors.push_back(Normal(state.shape, tensors.size()).to(state.dtype));
  return tensors;
}

struct Evaluation {
  at::Tensor operator[](Term term) const { return values[term.id].toTensor(); }

  Values values;
  // Divided by the count, if the graph has one.
  at::Tensor loss;
  // Holds a gradient for each entry of the state, which is zeros if it has none.
  Tensors gradients;
};

inline Evaluation Evaluate(const Graph& graph, const Tensors& inputs, const Tensors& state,
                           const TileContext& context = {}) {
  Evaluation result = {Values(graph.values), {}, {}};
  for (size_t i = 0; i < inputs.size(); ++i)
    result.values[graph.inputs[i].value] = inputs[i].clone();
  Tensors leaves;
  for (size_t i = 0; i < state.size(); ++i) {
    leaves.push_back(state[i].clone().requires_grad_(graph.state[i].requires_grad));
    result.values[graph.state[i].value] = leaves.back();
  }
  RunWholeBatch(graph, context, result.values);
  result.loss = result[{graph.loss}];
  if (graph.count) result.loss = result.loss.div(result[{*graph.count}]);
  if (result.loss.requires_grad()) torch::autograd::backward({result.loss});
  for (const at::Tensor& leaf : leaves)
    result.gradients.push_back(leaf.grad().defined() ? leaf.grad() : leaf.new_zeros(leaf.sizes()));
  return result;
}

inline Evaluation Evaluate(const Graph& graph, const Tensors& inputs) {
  return Evaluate(graph, inputs, StateOf(graph));
}

inline void ExpectClose(const at::Tensor& got, const at::Tensor& wanted) {
  ASSERT_EQ(got.sizes(), wanted.sizes());
  EXPECT_TRUE(got.allclose(wanted, 1e-9, 1e-11))
      << "they differ by " << got.sub(wanted).abs().max().item<double>();
}

// Lists the qualified names of the nodes' operators, without overloads.
inline std::vector<std::string> OperatorsOf(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) names.push_back(node.op.schema().name());
  return names;
}

// Lists each unit as "name[begin,end)".
inline std::vector<std::string> UnitsOf(const Graph& graph) {
  std::vector<std::string> units;
  for (const Unit& unit : graph.units)
    units.push_back(absl::StrCat(unit.name, "[", unit.begin, ",", unit.end, ")"));
  return units;
}

inline void ExpectRefusal(const absl::Status& status, const std::string& fragment) {
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << status;
  EXPECT_THAT(std::string(status.message()), testing::HasSubstr(fragment));
}

}  // namespace lockstep
