#include "worker/engine/models/losses/crops.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "worker/engine/mesh/random.h"
#include "worker/engine/models/modules.h"

namespace lockstep {
namespace {

Term GatherAll(Builder& b, Term block, bool by_rows) {
  return b.Call("lockstep::gather_tiles", {block, /*group_size=*/0, by_rows});
}

// Runs Sinkhorn's iterations over the whole batch, on scores of the shape rows × crops ×
// prototypes. Micro-batches exchange only their maxima and their sums.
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

}  // namespace

Model FinishWithCropLoss(Builder& b, const v1::JobSpec& run) {
  Term x = {b.OutputNamed(kEmbeddingsOutput).value};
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

}  // namespace lockstep
