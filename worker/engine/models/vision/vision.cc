#include "worker/engine/models/vision/vision.h"

#include "absl/strings/str_cat.h"
#include "common/spec/vision_spec.h"
#include "worker/engine/models/vision/regnet.h"

namespace lockstep {
namespace {

// Adds an MLP whose modules are named like those of a torch.nn.Sequential called head.layers.
template <typename Mlp>
Term AddMlp(Builder& b, const Mlp& spec, Term x, int64_t width) {
  int index = 0;
  const auto next = [&] {
    const std::string path = absl::StrCat("head.layers.", index++);
    b.BeginModule(path);
    return path;
  };
  for (int layer = 0; layer < spec.widths_size(); ++layer) {
    if (layer > 0) {
      if (spec.batch_norm()) x = AddBatchNorm(b, next(), {x}, width)[0];
      next();
      x = b.Call("aten::relu", {x});
    }
    if (layer > 0 && spec.dropout() > 0) {
      next();
      x = Dropout(b, x, spec.dropout());
    }
    x = AddLinear(b, next(), x, width, spec.widths(layer));
    width = spec.widths(layer);
  }
  return x;
}

// A micro-batch's rows stay in the order of its samples throughout, with each sample's crops
// together.
Model BuildOnCrops(Builder& b, const v1::JobSpec& run) {
  const auto& crops = run.data().crops();
  // Consecutive kinds of crops that have one size pass through the trunk as one batch.
  std::vector<Terms> groups;
  Ints counts;
  for (int i = 0; i < crops.size(); ++i) {
    const v1::Data::Crop& crop = crops[i];
    if (i == 0 || crop.size() != crops[i - 1].size()) {
      groups.emplace_back();
      counts.push_back(0);
    }
    counts.back() += crop.count();
    const Bounds side = {crop.size(), crop.size()};
    groups.back().push_back(
        b.AddInput({.name = absl::StrCat("crops", i),
                    .dtype = b.dtype(),
                    .shape = {Bounds(), {crop.count(), crop.count()}, {3, 3}, side, side}}));
  }
  Terms images;
  for (const Terms& group : groups) {
    const Term joined = group.size() == 1 ? group[0] : b.Call("aten::cat", {group, 1});
    images.push_back(b.Call("aten::flatten.using_ints", {joined, 0, 1}));
  }
  auto [features, width] = AddRegNet(b, run.model().regnet(), images);

  b.BeginUnit("head");
  int64_t total = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    features[i] = b.Call("aten::unflatten.int", {features[i], 0, Ints{-1, counts[i]}});
    total += counts[i];
  }
  Term x = b.Call("aten::flatten.using_ints", {b.Call("aten::cat", {features, 1}), 0, 1});
  const v1::Head& head = run.model().head();
  x = head.has_swav() ? AddMlp(b, head.swav(), x, width) : AddMlp(b, head.mlp(), x, width);
  x = b.Call("aten::unflatten.int", {x, 0, Ints{-1, total}});
  const auto& widths = head.has_swav() ? head.swav().widths() : head.mlp().widths();
  if (!widths.empty()) width = *widths.rbegin();
  b.AddOutput(kEmbeddingsOutput, x, {Bounds(), {total, total}, {width, width}});
  return b.FinishWithoutLoss();
}

}  // namespace

Model BuildVisionModel(const v1::JobSpec& run, at::ScalarType dtype) {
  const v1::Model& spec = run.model();
  if (spec.regnet().preset() == v1::RegNet::TINY) return BuildTinyRegNet(spec.regnet(), dtype);
  Builder b(dtype);
  b.BeginUnit("stem");
  if (ComparesCrops(run.loss())) return BuildOnCrops(b, run);

  const Term input = b.AddInput(
      {.name = "input", .dtype = dtype, .shape = {Bounds(), {3, 3}, Bounds(), Bounds()}});
  const auto [features, width] = AddRegNet(b, spec.regnet(), {input});
  b.BeginUnit("head");
  const v1::Head& head = spec.head();
  const int64_t channels =
      head.has_mlp() ? *head.mlp().widths().rbegin() : head.classifier().classes();
  const Term prediction = head.has_mlp() ? AddMlp(b, head.mlp(), features[0], width)
                                         : AddLinear(b, "head", features[0], width, channels);
  b.AddOutput(kPredictionOutput, prediction, {Bounds(), {channels, channels}});
  return b.FinishWithoutLoss();
}

}  // namespace lockstep
