#include "worker/engine/job/warnings.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "worker/engine/archive/size_conditions.h"
#include "worker/engine/models/globs.h"
#include "worker/engine/optim/muon.h"

namespace lockstep {
namespace {

// A cause for which the result depends on `cut.data`, and what the user can do about it.
struct Dependence {
  std::string cause;
  std::string advice;
};

std::vector<Dependence> DependencesOf(const Task& task) {
  const Graph& graph = task.model.graph;
  std::vector<Dependence> found;
  const int group = task.cut.sync_group.value_or(1);
  if (group != 0 && std::ranges::any_of(graph.nodes, IsTrainingBatchNorm)) {
    found.push_back({"batch norm sees only some of the batch",
                     group >= task.deal.tiles ? ""
                     : group > 1 ? "remove batch_norm.group_size for the whole batch's result"
                                 : "set `batch_norm: {sync: true}` for the whole batch's result"});
  }
  if (!task.model.cut_dependence.empty()) {
    found.push_back(
        {task.model.cut_dependence,
         task.spec.loss().whole_batch() || task.model.transformers_class
             ? "use `cut: {data: 1}` for the whole batch's result"
         : graph.inputs[0].shape[0].least == graph.inputs[0].shape[0].most
             ? "export the model with a dynamic batch"
             : "each micro-batch is computed on its own. Set `loss: {whole_batch: true}` for the "
               "whole batch's result"});
  }
  if (task.spec.loss().swav().queue_length() > 0) {
    found.push_back({"each micro-batch has a SwAV queue of its own",
                     "state cut.data, so that it stays the same on another mesh"});
  }
  // A random tensor can be sliced along two dims at most, and such rows would be a third.
  const auto has_inner_rows = [](const Node& node) {
    return DrawsInTraining(node) && (node.rows.dim > 0 || node.rows.repeats > 1);
  };
  const auto inner = std::ranges::find_if(graph.nodes, has_inner_rows);
  if (inner != graph.nodes.end() && std::ranges::min(task.cut.slices) > 1) {
    found.push_back(
        {Describe(*inner) + " draws for a tensor whose first dim is not the batch",
         absl::StrCat("leave out cut.tensor or cut.", task.cut.is_of_tokens ? "context" : "spatial",
                      " to get the same masks for every cut.data")});
  }
  return found;
}

// Returns a warning if the model's Python code may take another branch for `rows` than it took in
// the export, or else "".
std::string UnmetSizeCondition(const Task& task, int64_t rows, std::string_view what) {
  const std::vector<Input>& inputs = task.model.graph.inputs;
  // The export assumes two rows or more throughout, so a single row is judged as an odd number.
  const Batch shapes = task.samples.Shapes(rows == 1 ? 3 : rows);
  const auto size_of = [&](std::string_view name, int64_t dim) -> std::optional<int64_t> {
    const size_t index = std::ranges::find(inputs, name, &Input::name) - inputs.begin();
    if (index == inputs.size() || dim >= shapes[index].dim()) return std::nullopt;
    return shapes[index].size(dim);
  };
  for (const std::string& condition : task.model.size_conditions) {
    const std::optional<bool> is_met = MeetsSizeCondition(condition, size_of);
    if (is_met == true) continue;
    return absl::StrCat(task.model.field(), " was traced under the condition ",
                        condition.substr(0, 200),
                        is_met ? absl::StrCat(", which ", what, " of ", rows, " does not meet")
                               : ", which Lockstep cannot check",
                        ". If the model's code branches on that size, the archive has only the "
                        "example's branch, and the result may depend on cut.data");
  }
  return "";
}

void WarnOfSizeConditions(Task& task) {
  if (task.model.size_conditions.empty()) return;
  const int64_t batch = task.spec.batch_size();
  std::string warning = UnmetSizeCondition(task, batch, "a batch");
  for (const int tile : {0, task.deal.tiles - 1}) {
    if (warning.empty())
      warning = UnmetSizeCondition(task, task.RowsOf(tile, batch), "a micro-batch");
  }
  if (!warning.empty()) task.model.warnings.push_back(warning);
}

void WarnOfValidation(Task& task, bool knows_steps) {
  Model& model = task.model;
  if (knows_steps && task.spec.validation().every() > task.spec.steps() &&
      !task.spec.checkpoint().keep_best())
    model.warnings.emplace_back("validation.every is past the last step, so no validation runs");
  const auto draws = std::ranges::find_if(model.graph.nodes, [](const Node& node) {
    return node.op.Is(OperatorTraits::Kind::kRandomFill);
  });
  if (draws != model.graph.nodes.end() && !model.eval_ignores_draws) {
    model.warnings.push_back("validation: eval mode turns off dropout, but not " +
                             Describe(*draws));
  } else if (!model.eval_difference.empty()) {
    model.warnings.push_back("validation: " + model.eval_difference);
  }
}

// Such a tensor may hold hidden matrices, as the experts of a class with its own code for them do.
void WarnOfWhatMuonSkips(Task& task) {
  const std::vector<State>& state = task.model.graph.state;
  std::vector<std::string> skipped;
  for (const State& entry : state) {
    const auto decides = [&](const v1::Optimizer::Group& group) {
      const auto matches = [&](const std::string& glob) { return Matches(glob, entry); };
      return group.has_muon() && std::ranges::any_of(group.match(), matches);
    };
    if (entry.role == State::kParameter && entry.requires_grad && entry.shape.size() > 2 &&
        !HasMatrices(entry) && std::ranges::none_of(task.spec.optimizer().groups(), decides))
      skipped.push_back(entry.name);
  }
  if (skipped.empty()) return;
  task.model.warnings.push_back(absl::StrCat(
      "AdamW, and not Muon, updates the parameters that have over two dims, such as ", skipped[0],
      " (", skipped.size(), " in all); to accept that, put them in a group with `muon: false`"));
}

}  // namespace

std::string CutDependence(const Task& task) {
  const std::vector<Dependence> found = DependencesOf(task);
  return found.empty() ? "" : found[0].cause;
}

void AddWarnings(Task& task, bool knows_steps) {
  Model& model = task.model;
  for (const auto& [cause, advice] : DependencesOf(task)) {
    if (task.deal.tiles > 1 && !advice.empty()) {
      model.warnings.push_back(
          absl::StrCat("the result may depend on cut.data, as ", cause, "; ", advice));
    }
  }
  WarnOfSizeConditions(task);
  if (task.autocast && !model.unsuspended_block.empty()) {
    model.warnings.push_back(absl::StrCat(
        "model.exported turns autocast off in ", model.unsuspended_block,
        ", but that block runs under autocast; export the model again with lockstep.export"));
  }
  if (task.validation) WarnOfValidation(task, knows_steps);
  if (task.spec.optimizer().has_muon()) WarnOfWhatMuonSkips(task);
  if (task.spec.loss().swav().queue_start() >= task.spec.steps())
    model.warnings.emplace_back(
        "loss.swav.queue_start is not before the last step, so the queue is never used");
  if (task.memory_options.recomputes && model.graph.units.size() == 1)
    model.warnings.emplace_back("recompute saves nothing, as the model is one unit");
}

}  // namespace lockstep
