#include "worker/engine/job/load_model.h"

#include "common/formats/model_folder.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/engine/archive/import.h"
#include "worker/engine/models/file_tensors.h"
#include "worker/engine/models/globs.h"
#include "worker/engine/models/language/transformers.h"
#include "worker/engine/models/losses/losses.h"
#include "worker/engine/models/vision/layers.h"
#include "worker/engine/models/vision/vision.h"
#include "worker/engine/models/weight_names.h"
#include "worker/engine/models/weights.h"
#include "worker/engine/passes/passes.h"
#include "worker/engine/tuning/lora.h"

namespace lockstep {
namespace {

// Refuses the weights in `path`, if they lack any of `missing` or have misfits, or if `is_strict`
// and they have unused tensors. The message lists all three, since one often explains another.
absl::Status CheckMatch(const std::string& path, const std::vector<std::string>& missing,
                        const Unmatched& unmatched, bool is_strict, std::string_view advice) {
  if (missing.empty() && unmatched.misfits.empty() && (!is_strict || unmatched.unused.empty()))
    return absl::OkStatus();
  std::string message = absl::StrCat(path, " does not fit the model; ", advice, ":");
  if (!missing.empty()) absl::StrAppend(&message, "\n  it lacks ", BoundedList(missing));
  if (!unmatched.unused.empty())
    absl::StrAppend(&message, "\n  the model has no use for ", BoundedList(unmatched.unused));
  if (!unmatched.misfits.empty())
    absl::StrAppend(&message, "\n  ", BoundedList(unmatched.misfits, "\n  "));
  return BadInput(message);
}

void WarnOfUnused(const std::string& path, const Unmatched& unmatched, Model& model) {
  if (unmatched.unused.empty()) return;
  model.warnings.push_back(
      absl::StrCat(path, ": the model has no use for ", BoundedList(unmatched.unused)));
}

// Opens weights under the names that the model has for its tensors.
absl::StatusOr<Weights> OpenWeightsFor(const Inputs& inputs, const std::string& path,
                                       Model& model) {
  ASSIGN_OR_RETURN(Weights weights, OpenWeights(inputs, path, model.warnings));
  return ConvertFileTensors(std::move(weights), model);
}

// Marks the matrices of the model's adapter, which no file of the model's own weights has.
std::vector<bool> AdapterMatrices(const Model& model) {
  std::vector<bool> marks(model.graph.state.size());
  if (!model.adapter) return marks;
  for (const Adapter::Layer& layer : model.adapter->layers) marks[layer.a] = marks[layer.b] = true;
  return marks;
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
  ASSIGN_OR_RETURN(const Weights weights, OpenWeightsFor(inputs, spec.from(), model));
  // The trace of a script that uses PEFT has the adapter too.
  const bool has_adapter =
      spec.all_buffers() &&
      std::ranges::any_of(weights, [](const auto& entry) { return entry.first.ends_with(kLoraA); });
  const Unmatched unmatched =
      UseWeights(weights, has_adapter ? std::vector<bool>(state.size()) : AdapterMatrices(model),
                 spec.all_buffers(), model);
  std::vector<bool> given(state.size(), true);
  std::vector<std::string> missing;
  for (const int index : unmatched.missing) {
    given[index] = false;
    const auto allows = [&](const std::string& glob) { return Matches(glob, state[index]); };
    if (std::ranges::none_of(spec.allow_missing(), allows)) missing.push_back(state[index].name);
  }
  RETURN_IF_ERROR(CheckMatch(spec.from(), missing, unmatched, /*is_strict=*/false,
                             "save the tensors with the model's names and shapes, or leave some "
                             "out and list them in allow_missing"));
  WarnOfUnused("model.weights", unmatched, model);
  return given;
}

absl::Status UseFolderWeights(const v1::Model& spec, const Inputs& inputs, std::vector<bool> given,
                              Model& model) {
  const std::string& folder = spec.hugging_face();
  if (!HasWeights(inputs, folder)) {
    return BadInput(folder, " has no model.safetensors; save the weights in that format, or give ",
                    "`init: random`");
  }
  ASSIGN_OR_RETURN(const Weights weights, OpenWeightsFor(inputs, folder, model));
  const TransformersClass made = model.transformers_class.value_or(TransformersClass());
  for (size_t i = 0; i < given.size(); ++i)
    given[i] = given[i] || made.fresh.contains(model.graph.state[i].name);
  Unmatched unmatched = UseWeights(weights, given, /*all_buffers=*/false, model);
  std::erase_if(unmatched.unused, [&](const std::string& name) {
    return made.unused.contains(WithoutWrappers(name));
  });
  std::vector<std::string> missing;
  for (const int index : unmatched.missing) missing.push_back(model.graph.state[index].name);
  RETURN_IF_ERROR(CheckMatch(folder, missing, unmatched, /*is_strict=*/!spec.has_config(),
                             "its weights must be those of the model that the config describes"));
  WarnOfUnused("model.hugging_face", unmatched, model);
  return absl::OkStatus();
}

bool StartsFromFolder(const v1::Model& spec) {
  return spec.has_hugging_face() && spec.init() != v1::Model::RANDOM;
}

// If the job's files give a tied weight two values, returns words that name the file and both.
absl::StatusOr<std::optional<std::string>> FindBrokenTieInFiles(const v1::Model& spec,
                                                                const Inputs& inputs,
                                                                const Model& model) {
  const auto is_tied = [](const State& state) { return !state.aliases.empty(); };
  if (std::ranges::none_of(model.graph.state, is_tied)) return std::nullopt;
  std::vector<std::string> paths;
  if (spec.has_weights()) paths.push_back(spec.weights().from());
  if (StartsFromFolder(spec)) paths.push_back(spec.hugging_face());
  for (const std::string& path : paths) {
    // The functions above report what is wrong with a file, if the job turns out to need it.
    std::vector<std::string> warnings;
    const absl::StatusOr<Weights> weights = OpenWeights(inputs, path, warnings);
    if (!weights.ok()) continue;
    ASSIGN_OR_RETURN(const std::optional<std::string> names, FindBrokenTie(*weights, model));
    if (names) return absl::StrCat(path, " has different values for ", *names);
  }
  return std::nullopt;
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
  const v1::Model& spec = run.model();
  if (spec.has_exported() || spec.has_graph()) {
    field = spec.has_graph() ? "model.graph" : "model.exported";
    ASSIGN_OR_RETURN(const InputFile file,
                     Within(field, inputs.Open(spec.has_graph() ? spec.graph() : spec.exported())));
    absl::StrAppend(&field, ": ", file.name);
    ASSIGN_OR_RETURN(model, Within(field, ImportArchive(file.file, dtype)));
    if (spec.has_graph()) RETURN_IF_ERROR(Within(field, CheckClassFitsJob(spec, inputs, model)));
    for (auto& [index, extents] : model.extents) {
      for (Extent& extent : extents)
        extent.path = spec.has_graph() ? spec.graph() : spec.exported();
    }
  } else {
    ASSIGN_OR_RETURN(model, BuildWithoutLoss(run, inputs, dtype));
    model = AddLoss(std::move(model), run, dtype);
  }
  PassOptions options = {run.loss().whole_batch()};
  absl::Status adapted;
  if (spec.has_lora()) {
    ASSIGN_OR_RETURN(const LoraSettings lora,
                     Within("model.lora.from", ReadLoraSettings(spec.lora(), inputs)));
    options.adapt = [&adapted, lora](Model& base) { return adapted = AddAdapter(lora, base); };
  }
  const absl::Status passed = RunPasses(model, options);
  RETURN_IF_ERROR(Within(adapted.ok() ? field : "model.lora", passed));
  return model;
}

constexpr char kTieKey[] = "tie_word_embeddings";

v1::JobSpec Untied(v1::JobSpec run) {
  (*run.mutable_model()->mutable_config()->mutable_fields())[kTieKey].set_bool_value(false);
  return run;
}

// As Transformers does, this unties a language model's head from its embedding if the weights give
// the two different values. The ties of an imported model are part of its graph.
absl::StatusOr<Model> ModelWithTiesOfWeights(const v1::JobSpec& run, const Inputs& inputs,
                                             at::ScalarType dtype) {
  ASSIGN_OR_RETURN(Model model, ModelAfterPasses(run, inputs, dtype));
  ASSIGN_OR_RETURN(const std::optional<std::string> broken,
                   FindBrokenTieInFiles(run.model(), inputs, model));
  if (!broken) return model;
  if (model.is_imported()) {
    return BadInput("model.weights: ", *broken,
                    ", which are one tensor in the model; remove one of them from the file");
  }
  ASSIGN_OR_RETURN(model, ModelAfterPasses(Untied(run), inputs, dtype));
  model.warnings.push_back(absl::StrCat(
      *broken, ", so they train untied although the config ties them, as in Transformers; set ",
      "tie_word_embeddings to false, or remove the head from the file to tie them"));
  return model;
}

// Refuses a job that would start a tensor with no values. `is_loaded` marks those that files give.
absl::Status CheckAllHaveValues(const v1::Model& spec, const std::vector<bool>& is_loaded,
                                const Model& model) {
  std::vector<std::string> names;
  for (const int index : model.without_values) {
    if (!is_loaded[index]) names.push_back(model.graph.state[index].name);
  }
  // With RANDOM, a checkpoint follows, or the client has checked the class's initial values.
  if (names.empty() || spec.init() == v1::Model::RANDOM || spec.has_graph())
    return absl::OkStatus();
  return BadInput("model.exported was on the meta device, so it has no values for ",
                  BoundedList(names), "; give them in model.weights.from");
}

}  // namespace

absl::StatusOr<Model> LoadModel(const v1::JobSpec& run, const Inputs& inputs,
                                at::ScalarType dtype) {
  const v1::Model& spec = run.model();
  ASSIGN_OR_RETURN(Model model, ModelWithTiesOfWeights(run, inputs, dtype));
  if (spec.has_tensor_plan()) {
    const auto& plan = spec.tensor_plan();
    model.tensor_plan = {{plan.column().begin(), plan.column().end()},
                         {plan.row().begin(), plan.row().end()}};
  }
  return model;
}

absl::Status UseInitialWeights(const v1::Model& spec, const Inputs& inputs, Model& model) {
  std::vector<bool> given = AdapterMatrices(model);
  if (spec.has_weights()) {
    ASSIGN_OR_RETURN(given,
                     Within("model.weights", UseGivenWeights(spec.weights(), inputs, model)));
  }
  if (StartsFromFolder(spec) && std::ranges::count(given, false) > 0) {
    RETURN_IF_ERROR(Within("model.hugging_face", UseFolderWeights(spec, inputs, given, model)));
  }
  if (model.adapter && !model.extents.contains(model.adapter->layers.at(0).a)) {
    ASSIGN_OR_RETURN(const LoraSettings lora, ReadLoraSettings(spec.lora(), inputs));
    RETURN_IF_ERROR(Within("model.lora.from", UseAdapterWeights(lora, model)));
  }
  return CheckAllHaveValues(spec, given, model);
}

v1::JobSpec RunToRestore(const v1::JobSpec& run, const v1::Checkpoint& checkpoint) {
  // The initial weights may have untied the head, which the checkpoint's config then shows.
  const Json config = ParseJsonObject(checkpoint.config_json()).value_or(Json::object());
  const bool is_untied =
      !run.model().has_graph() && config.contains(kTieKey) && config[kTieKey] == false;
  return WithoutInitialWeights(is_untied ? Untied(run) : run);
}

}  // namespace lockstep
