#include "worker/engine/job/load_model.h"

#include "common/status.h"
#include "worker/engine/archive/import.h"
#include "worker/engine/models/globs.h"
#include "worker/engine/models/language/transformers.h"
#include "worker/engine/models/losses/losses.h"
#include "worker/engine/models/vision/layers.h"
#include "worker/engine/models/vision/vision.h"
#include "worker/engine/models/weights.h"
#include "worker/engine/passes/passes.h"

namespace lockstep {
namespace {

std::string AndMore(const std::string& first, size_t count) {
  return count == 1 ? first : absl::StrCat(first, " and ", count - 1, " more");
}

// Takes initial values from `model.weights`, and returns which entries of the state it gave.
absl::StatusOr<std::vector<bool>> UseGivenWeights(const v1::Model::Weights& spec,
                                                  const Inputs& inputs, Model& model) {
  const std::vector<State>& state = model.graph.state;
  for (const std::string& glob : spec.allow_missing()) {
    if (std::ranges::none_of(state, std::bind_front(Matches, glob))) {
      return BadInput("allow_missing: ", glob, " matches no tensor; they have names such as ",
                      state[0].name);
    }
  }
  ASSIGN_OR_RETURN(Weights weights, OpenWeights(inputs, spec.from()));
  ASSIGN_OR_RETURN(
      const Unmatched unmatched,
      UseWeights(std::move(weights), std::vector<bool>(state.size()), spec.all_buffers(), model));
  std::vector<bool> given(state.size(), true);
  for (const int index : unmatched.missing) {
    given[index] = false;
    const auto allows = [&](const std::string& glob) { return Matches(glob, state[index]); };
    if (std::ranges::none_of(spec.allow_missing(), allows)) {
      return BadInput(spec.from(), " lacks ", state[index].name,
                      "; to keep its initial value, list it in allow_missing");
    }
  }
  if (!unmatched.unused.empty()) {
    model.warnings.push_back(absl::StrCat("model.weights: the model has no use for ",
                                          AndMore(unmatched.unused[0], unmatched.unused.size())));
  }
  return given;
}

absl::Status UseFolderWeights(const v1::Model& spec, const Inputs& inputs,
                              const std::vector<bool>& given, Model& model) {
  const std::string& folder = spec.hugging_face();
  if (!HasWeights(inputs, folder)) {
    return BadInput(folder, " has no model.safetensors; save the weights in that format, or give ",
                    "`init: random`");
  }
  ASSIGN_OR_RETURN(Weights weights, OpenWeights(inputs, folder));
  ASSIGN_OR_RETURN(const Unmatched unmatched,
                   UseWeights(std::move(weights), given, /*all_buffers=*/false, model));
  if (!unmatched.missing.empty()) {
    const std::string& first = model.graph.state[unmatched.missing[0]].name;
    return BadInput("the weights in ", folder, " lack ", AndMore(first, unmatched.missing.size()),
                    ", which the config calls for");
  }
  if (unmatched.unused.empty()) return absl::OkStatus();
  const std::string message = absl::StrCat("the weights in ", folder, " have ",
                                           AndMore(unmatched.unused[0], unmatched.unused.size()),
                                           ", which the config has no use for");
  if (!spec.has_config()) return BadInput(message);
  model.warnings.push_back(message);
  return absl::OkStatus();
}

absl::StatusOr<Model> BuildWithoutLoss(const v1::JobSpec& run, const Inputs& inputs,
                                       at::ScalarType dtype) {
  const v1::Model& spec = run.model();
  if (spec.has_regnet()) return BuildVisionModel(run, dtype);
  if (!spec.layers().empty()) return BuildLayers(spec, run.loss().gradient_penalty() > 0, dtype);
  return BuildFromConfig(spec, inputs, dtype);
}

absl::StatusOr<Model> ModelAfterPasses(const v1::JobSpec& run, const Inputs& inputs,
                                       at::ScalarType dtype) {
  Model model;
  std::string field = "model";
  if (run.model().has_exported()) {
    ASSIGN_OR_RETURN(const InputFile file,
                     Within("model.exported", inputs.Open(run.model().exported())));
    field = "model.exported: " + file.name;
    ASSIGN_OR_RETURN(model, Within(field, ImportArchive(*file.file, dtype)));
  } else {
    ASSIGN_OR_RETURN(model, BuildWithoutLoss(run, inputs, dtype));
    model = AddLoss(std::move(model), run, dtype);
  }
  RETURN_IF_ERROR(Within(field, RunPasses(model, {run.loss().whole_batch()})));
  return model;
}

}  // namespace

absl::StatusOr<Model> LoadModel(const v1::JobSpec& run, const Inputs& inputs,
                                at::ScalarType dtype) {
  const v1::Model& spec = run.model();
  ASSIGN_OR_RETURN(Model model, ModelAfterPasses(run, inputs, dtype));
  if (spec.has_tensor_plan()) {
    const auto& plan = spec.tensor_plan();
    model.tensor_plan = {{plan.column().begin(), plan.column().end()},
                         {plan.row().begin(), plan.row().end()}};
  }
  std::vector<bool> given(model.graph.state.size());
  if (spec.has_weights()) {
    ASSIGN_OR_RETURN(given,
                     Within("model.weights", UseGivenWeights(spec.weights(), inputs, model)));
  }
  if (spec.has_hugging_face() && spec.init() != v1::Model::RANDOM &&
      std::ranges::count(given, false) > 0) {
    RETURN_IF_ERROR(Within("model.hugging_face", UseFolderWeights(spec, inputs, given, model)));
  }
  return model;
}

}  // namespace lockstep
