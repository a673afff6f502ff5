// A partitioned convolution on real groups, against stock LibTorch on one device.
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/pad.h>
#include <torch/csrc/autograd/autograd.h>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/engine/training/helpers.h"
#include "worker/engine/mesh/random.h"
#include "worker/engine/models/builder.h"
#include "worker/engine/partition/partition.h"

namespace lockstep {
namespace {

enum class LossKind : uint8_t { kGradient, kCombined, kSquaredGradient, kSquare };

struct Case {
  int64_t dims = 1;
  int64_t cut_dim = 2;
  int64_t kernel = 3;
  bool is_circular = true;
  LossKind loss = LossKind::kGradient;
  int64_t length = 16;
  int64_t stride = 1;
  int64_t padding = kernel % 2 == 1 ? kernel / 2 : 0;
  int64_t dilation = 1;

  Ints Shape(int64_t rows, int64_t channels, int64_t size) const {
    Ints shape = {rows, channels};
    shape.resize(2 + dims, size);
    return shape;
  }
};

struct Outcome {
  at::Tensor loss, y, slope, of_input, of_weight;
};

void Differentiate(Outcome& outcome, const at::Tensor& x, const at::Tensor& weight) {
  const auto found =
      torch::autograd::grad({outcome.loss}, {x, weight}, {}, {}, false, /*allow_unused=*/true);
  outcome.of_input = found[0].defined() ? found[0] : x.detach().mul(0);
  outcome.of_weight = found[1];
}

Outcome OnOneDevice(const Case& c, const at::Tensor& x, const at::Tensor& weight) {
  Outcome o;
  o.y = at::convolution(c.is_circular ? at::pad(x, Ints(2 * c.dims, c.padding), "circular") : x,
                        weight, {}, Ints(c.dims, c.stride),
                        Ints(c.dims, c.is_circular ? 0 : c.padding), Ints(c.dims, 1), false,
                        Ints(c.dims, 0), 1);
  o.slope = torch::autograd::grad(
      {(c.loss == LossKind::kSquaredGradient ? o.y.square() : o.y).sum()}, {x}, {}, true, true)[0];
  o.loss = (c.loss == LossKind::kSquare            ? o.y.square()
            : c.loss == LossKind::kSquaredGradient ? o.slope.square()
                                                   : o.slope)
               .mean();
  if (c.loss == LossKind::kCombined) o.loss = o.loss.add(o.y.pow(4).sum().sqrt());
  Differentiate(o, x, weight);
  return o;
}

struct Built {
  Model model;
  Term y, slope;
};

Built Build(const Case& c, const InitialValue& initial_weight = 0.0) {
  Builder b(at::kFloat);
  b.BeginUnit("all");
  const Term x = b.AddInput({.name = "x", .dtype = at::kFloat, .shape = {}});
  const Term weight = b.Parameter("weight", c.Shape(8, 4, c.kernel), initial_weight);
  const Term padded =
      c.is_circular ? b.Call("aten::pad", {x, Ints(2 * c.dims, c.padding), std::string("circular")})
                    : x;
  const Term y = b.Call("aten::conv" + std::to_string(c.dims) + "d",
                        {padded, weight, c10::IValue(), Ints(c.dims, c.stride),
                         Ints(c.dims, c.is_circular ? 0 : c.padding), Ints(c.dims, c.dilation)});
  const auto power = [&](Term base, int exponent) {
    return b.Call("aten::pow.Tensor_Scalar", {base, exponent});
  };
  const Term slope =
      b.Call("lockstep::grad",
             {b.Call("aten::sum", {c.loss == LossKind::kSquaredGradient ? power(y, 2) : y}),
              std::vector{x}});
  Term loss = b.Call("aten::mean", {c.loss == LossKind::kSquare            ? power(y, 2)
                                    : c.loss == LossKind::kSquaredGradient ? power(slope, 2)
                                                                           : slope});
  if (c.loss == LossKind::kCombined)
    loss = b.Call("aten::add.Tensor",
                  {loss, b.Call("aten::sqrt", {b.Call("aten::sum", {power(y, 4)})})});
  return {b.Finish(loss), y, slope};
}

absl::StatusOr<Part> PartOfCase(const Case& c, const Model& model, int slabs, int slab) {
  const at::Tensor shape = at::empty(c.Shape(1, 4, c.length), at::kMeta);
  return Partition(model, model.ShapesFor({shape}), {{1, slabs}, c.cut_dim},
                   {TileRange{0, 1}, TileRange{slab, slab + 1}});
}

// Trains one pass with a micro-batch on each replica, so that the engine itself averages them.
at::Tensor WeightGradientOfSession(const Mesh& mesh, const Model& model, const Part& part,
                                   const at::Tensor& x) {
  const int replicas = mesh.group(kReplicateAxis).size();
  Session session(
      mesh, model, part,
      {.deal = {replicas, replicas, 1}, .slices = {1, mesh.group(kSpatialAxis).size()}});
  EXPECT_TRUE(session.Initialise().ok());
  session.Forward(1, {{mesh.coordinate(kReplicateAxis), 1, {x}}});
  session.Backward();
  return Assemble(mesh, session.SharesOfGradients().at(0), model.graph.state[0].shape);
}

Outcome OnSlabs(const Case& c, const Mesh& mesh, const at::Tensor& x, const at::Tensor& weight) {
  const Slices slabs = {&mesh.group(kSpatialAxis), mesh.group(kSpatialAxis).size()};
  const Built built = Build(c, CopyOf(weight));
  const Part part = PartOfCase(c, built.model, slabs.count, mesh.coordinate(kSpatialAxis)).value();
  EXPECT_THAT(part.fallbacks, testing::IsEmpty());
  Values values(part.graph.values);
  values[part.graph.inputs[0].value] = x;
  values[part.graph.state[0].value] = weight;
  for (int node = 0; node < std::ssize(part.graph.nodes); ++node)
    RunNode(part.graph, node, {.slices = {Slices(), slabs}}, values);
  const auto gathered = [&](Term term) {
    const Cells& cells = part.cells.at(term.id);
    return Apply({Move::kGather, cells.cuts[kSpatialCut].value()}, slabs,
                 {values[cells.ids[0]].toTensor()})[0];
  };
  Outcome o = {
      values[part.graph.loss].toTensor(), gathered(built.y), gathered(built.slope), {}, {}};
  Differentiate(o, x, weight);
  o.of_weight = WeightGradientOfSession(mesh, built.model, part, x);
  return o;
}

void ExpectAlike(const Case& c, const Mesh& mesh, bool has_own_data) {
  SCOPED_TRACE(testing::Message() << c.dims << " dims, cut " << c.cut_dim << ", kernel " << c.kernel
                                  << ", stride " << c.stride);
  const int replica = has_own_data ? mesh.coordinate(kReplicateAxis) : 0;
  const at::Tensor weight = RandomTensor(c.Shape(8, 4, c.kernel), 0, 0.1).requires_grad_();
  const auto input = [&](int of) {
    return RandomTensor(c.Shape(1, 4, c.length), 1 + of).requires_grad_();
  };
  const Outcome got = OnSlabs(c, mesh, input(replica), weight);
  Outcome want = OnOneDevice(c, input(replica), weight);
  if (has_own_data)
    want.of_weight =
        want.of_weight.add(OnOneDevice(c, input(1 - replica), weight).of_weight).div(2);
  for (const auto part :
       {&Outcome::loss, &Outcome::y, &Outcome::slope, &Outcome::of_input, &Outcome::of_weight}) {
    EXPECT_TRUE((got.*part).allclose(want.*part, 1e-3, 1e-4));
  }
}

void RunMatrix(LossKind loss, bool is_circular, bool has_own_data) {
  OnMesh(TrainingAxes({.replicate = 2, .spatial = 2}), [&](const Mesh& mesh) {
    for (int64_t dims = 1; dims <= 3; ++dims) {
      for (int64_t cut_dim = 2; cut_dim < 2 + dims; ++cut_dim) {
        for (const int64_t kernel : {1, 3, 5})
          ExpectAlike({dims, cut_dim, kernel, is_circular, loss}, mesh, has_own_data);
      }
    }
  });
}

TEST(ConvolutionTest, GradientLoss) { RunMatrix(LossKind::kGradient, true, false); }

TEST(ConvolutionTest, CombinedLoss) { RunMatrix(LossKind::kCombined, true, false); }

TEST(ConvolutionTest, SquaredGradientLossOnDifferentData) {
  for (const bool is_circular : {true, false})
    RunMatrix(LossKind::kSquaredGradient, is_circular, true);
}

TEST(ConvolutionTest, Strides) {
  OnMesh(TrainingAxes({.spatial = 4}), [](const Mesh& mesh) {
    for (int64_t dims = 1; dims <= 3; ++dims) {
      for (const int64_t kernel : {1, 2, 3}) {
        for (const int64_t stride : {2, 4})
          ExpectAlike({dims, 1 + dims, kernel, false, LossKind::kSquare, 64, stride}, mesh, false);
      }
    }
  });
}

// A cut of dim 0 or 1 is not here, as the check of a job refuses it.
TEST(ConvolutionTest, EachBrokenRuleIsAnError) {
  const std::vector<std::pair<Case, std::string>> table = {
      {{.is_circular = false, .dilation = 2}, "dilation 2"},
      {{.length = 12, .stride = 2}, "the stride 2"},
      {{.is_circular = false, .padding = 0}, "padding 0"},
      {{.padding = 2}, "padding 2"},
      {{.kernel = 2, .is_circular = false, .stride = 2, .padding = 1}, "padding 1"},
      {{.kernel = 4, .is_circular = false, .stride = 2}, "kernel 4, stride 2"},
      {{.kernel = 11}, "narrower than the halo"},
      {{.kernel = 11, .is_circular = false}, "narrower than the halo"},
      {{.cut_dim = 3}, "along dim 3 (cut.spatial_dim), as it has only 3 dims"}};
  for (const auto& [c, cause] : table) {
    EXPECT_THAT(PartOfCase(c, Build(c).model, 4, 0).status().message(), testing::HasSubstr(cause));
  }
}

}  // namespace
}  // namespace lockstep
