#include "worker/engine/models/vision.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/spec/vision_spec.h"
#include "worker/engine/mesh/random.h"
#include "worker/engine/models/regnet.h"
#include "worker/engine/models/supervised.h"

namespace lockstep {
namespace {

// As a torch.nn.Sequential called head.layers.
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

Term GatherAll(Builder& b, Term block, bool by_rows) {
  return b.Call("lockstep::gather_tiles", {block, /*group_size=*/0, by_rows});
}

// From scores of the shape rows × crops × prototypes. Only their maxima and sums travel.
Term Sinkhorn(Builder& b, const v1::Loss::Swav& spec, Term scores) {
  const Term scaled = b.Call("aten::div.Scalar", {scores, spec.epsilon()});
  const Term maxima = GatherAll(b, b.Call("aten::amax", {scaled, Ints{0, 2}, true}), false);
  Term q = b.Call("aten::exp",
                  {b.Call("aten::sub.Tensor", {scaled, b.Call("aten::amax", {maxima, Ints{0}})})});
  for (int iteration = 0; iteration < spec.iterations(); ++iteration) {
    q = b.Call("lockstep::sinkhorn_step",
               {q, GatherAll(b, b.Call("lockstep::sinkhorn_sums", {q}), false), iteration == 0});
  }
  return q;
}

// `rows` are the embeddings, of the shape samples × crops × width.
Term AddSwav(Builder& b, const v1::JobSpec& run, Term rows) {
  const v1::Head::Swav& head = run.model().head().swav();
  const v1::Loss::Swav& spec = run.loss().swav();
  const int64_t width = *head.widths().rbegin();
  const Ints assigning(spec.assignment_crops().begin(), spec.assignment_crops().end());

  b.BeginUnit("head.prototypes");
  const Term z = b.Call("lockstep::unit_rows", {b.LeaveAutocast(rows)});
  Terms picked;
  for (const int64_t crop : assigning) picked.push_back(b.Call("aten::select.int", {z, 1, crop}));
  const Term fresh = b.Call("aten::detach", {b.Call("aten::stack", {picked, 1})});
  Term assigned = fresh;
  if (spec.queue_length() > 0) {
    const int64_t length =
        spec.queue_length() / run.batch_size() * run.batch_size() / run.cut().data();
    const double bound = std::sqrt(3 / static_cast<double>(width));
    const Term queue =
        b.Buffer("loss.queue", {length, std::ssize(assigning), width}, b.dtype(),
                 Distribution{Distribution::kUniform, -bound, bound}, /*is_saved=*/false);
    assigned = b.Call("lockstep::with_queue", {fresh, queue, Argument::kStep, spec.queue_start()});
    b.Call("lockstep::push_queue_", {queue, fresh, Argument::kStep, spec.queue_start()});
  }

  Terms losses;
  for (const int count : head.prototypes()) {
    const std::string path = absl::StrCat("head.prototypes.", losses.size());
    b.BeginModule(path);
    const Term prototypes =
        b.Parameter(path + ".weight", {count, width}, DefaultUniform({count, width}));
    if (head.normalize_prototypes()) b.KeepUnitRows(prototypes);
    const Term scores = b.Call("aten::linear", {z, prototypes});
    const Term fixed = b.Call("aten::linear", {assigned, b.Call("aten::detach", {prototypes})});
    b.BeginModule("loss");
    const Term codes = b.Call("lockstep::sinkhorn_codes", {Sinkhorn(b, spec, fixed), fresh,
                                                           Argument::kStep, spec.hard_steps()});
    losses.push_back(b.Call("lockstep::swav", {scores, codes, assigning, spec.temperature()}));
  }
  return b.Call("aten::mean", {b.Call("aten::stack", {losses})});
}

// A tile's rows stay sample by sample throughout, with each sample's crops together.
Model BuildOnCrops(Builder& b, const v1::JobSpec& run) {
  const auto& crops = run.data().crops();
  // Neighbours of one size pass through the trunk as one batch.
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

  const v1::Loss& loss = run.loss();
  if (loss.has_swav()) return b.Finish(AddSwav(b, run, x));
  b.BeginModule("loss");
  x = b.LeaveAutocast(x);
  if (loss.has_barlow_twins())
    return b.Finish(
        b.Call("lockstep::barlow_twins",
               {GatherAll(b, x, true), loss.barlow_twins().lambda(), loss.barlow_twins().scale()}));
  x = b.Call("lockstep::unit_rows", {x});
  return b.Finish(b.Call("lockstep::simclr", {x, GatherAll(b, x, true), Argument::kFirstRow,
                                              loss.simclr().temperature()}));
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
  if (spec.head().has_mlp()) {
    const v1::Head::Mlp& mlp = spec.head().mlp();
    return FinishSupervised(b, run.loss(),
                            {AddMlp(b, mlp, features[0], width), *mlp.widths().rbegin()});
  }
  const int64_t classes = spec.head().classifier().classes();
  return FinishSupervised(b, run.loss(),
                          {AddLinear(b, "head", features[0], width, classes), classes});
}

}  // namespace lockstep
