// A small model with the awkward features of real ones, which can be cut along every axis but the
// spatial one, and the same model in stock LibTorch.
#pragma once

#include <ATen/ops/linear.h>

#include "tests/engine/training/helpers.h"
#include "worker/engine/models/builder.h"

namespace lockstep::tied {

// Five samples make three micro-batches of unequal size. The hidden width makes three unequal
// slices.
inline constexpr int kTiles = 3;
inline constexpr int64_t kRows = 5;
inline constexpr int64_t kWidth = 20;
inline constexpr int64_t kHidden = 37;

// The first weight is used again in the last unit, and so lies in two pipeline stages.
inline std::vector<at::Tensor> InitialWeights() {
  return {RandomTensor({kWidth, kWidth}, 1, 0.3), RandomTensor({kHidden, kWidth}, 2, 0.3),
          RandomTensor({kWidth, kHidden}, 3, 0.3)};
}

inline at::Tensor BatchOf(int step) { return RandomTensor({kRows, kWidth}, 100 + step); }

inline at::Tensor StockLoss(const std::vector<at::Tensor>& weights, const at::Tensor& x) {
  const at::Tensor hidden = at::linear(at::linear(x, weights[0]), weights[1]).tanh();
  return at::linear(at::linear(hidden, weights[2]), weights[0]).pow(2).mean();
}

inline Model MakeModel() {
  const std::vector<at::Tensor> weights = InitialWeights();
  Builder b(at::kFloat);
  const auto parameter = [&](const std::string& name, int index) {
    return b.Parameter(name, weights[index].sizes().vec(), CopyOf(weights[index]));
  };
  Term x = b.AddInput({.name = "input", .dtype = at::kFloat, .shape = std::vector<Bounds>(2)});
  b.BeginUnit("first");
  const Term shared = parameter("shared.weight", 0);
  x = b.Call("aten::linear", {x, shared});
  b.BeginUnit("block");
  x = b.Call("aten::tanh", {b.Call("aten::linear", {x, parameter("up.weight", 1)})});
  x = b.Call("aten::linear", {x, parameter("down.weight", 2)});
  b.BeginUnit("last");
  x = b.Call("aten::pow.Tensor_Scalar", {b.Call("aten::linear", {x, shared}), 2});
  Model model = b.Finish(b.Call("aten::mean", {x}));
  model.tensor_plan = {{"up"}, {"down"}};
  return model;
}

// Runs `body` on each rank's session of a mesh. Every mesh has the same cut.
inline void OnSessions(const Model& model, const MeshSizes& sizes, Session::Options options,
                       const std::function<void(Session&, const Mesh&)>& body) {
  constexpr int kSlices = 3;
  options.deal = {kTiles, sizes.replicate, sizes.shard};
  options.slices = {kSlices, 1};
  if (sizes.pipeline == 2) options.stages = {0, 2, 3};
  const Values shapes = model.ShapesFor({at::empty({2, kWidth}, at::kMeta)});
  OnMesh(TrainingAxes(sizes), [&](const Mesh& mesh) {
    const TileRange own = PartOf(kSlices, sizes.tensor, mesh.coordinate(kTensorAxis));
    Session session(mesh, model,
                    Partition(model, shapes, {options.slices}, {own, TileRange{0, 1}}).value(),
                    options);
    body(session, mesh);
  });
}

inline void TrainStep(Session& session, int step, double learning_rate) {
  std::vector<Tile> tiles;
  for (const int tile : session.own_tiles()) {
    const TileRange rows = PartOf(kRows, kTiles, tile);
    tiles.push_back(
        {rows.begin, rows.size(), {BatchOf(step).slice(0, rows.begin, rows.end).clone()}});
  }
  session.Forward(step, tiles);
  session.Backward();
  session.Step(session.GradientNorm(), learning_rate);
}

inline std::vector<at::Tensor> WeightsOf(const Session& session, const Mesh& mesh) {
  std::vector<at::Tensor> weights;
  for (int index = 0; index < std::ssize(session.graph().state); ++index)
    weights.push_back(
        Assemble(mesh, session.ShareOfState(index), session.graph().state[index].shape));
  return weights;
}

}  // namespace lockstep::tied
