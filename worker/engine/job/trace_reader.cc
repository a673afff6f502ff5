#include "worker/engine/job/trace_reader.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/formats/trace_folder.h"
#include "common/status.h"
#include "common/version.h"
#include "worker/engine/job/trace_steps.h"
#include "worker/engine/job/warnings.h"
#include "worker/engine/tuning/peft.h"

namespace lockstep {
namespace {

absl::Status CheckStep(const Task& task, int step, const std::vector<int64_t>& rows, bool syncs) {
  const int64_t samples = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  if (samples != task.spec.batch_size()) {
    return BadInput("its step ", step, " has ", samples,
                    " samples over all ranks and micro-batches", ", but batch_size is ",
                    task.spec.batch_size());
  }
  if (syncs != task.spec.batch_norm().sync())
    return BadInput("its batch norm is ", syncs ? "" : "not ",
                    "synchronised; give the job the same batch_norm.sync");
  std::vector<int64_t> tiles;
  for (int tile = 0; tile < task.deal.tiles; ++tile) tiles.push_back(task.RowsOf(tile, samples));
  const std::string dependence = CutDependence(task);
  if (dependence.empty() || tiles == rows) return absl::OkStatus();
  return BadInput(dependence, ", and its micro-batches have ", absl::StrJoin(rows, ", "),
                  " samples; give the job `cut: {data: ", rows.size(), "}`");
}

absl::Status ReadSketches(const Task& task, const std::map<std::string, Array>& arrays, int step,
                          v1::Observation& observation) {
  observation.set_step(step);
  // No run observes the frozen weights of a model with an adapter.
  std::set<std::string_view> unobserved;
  for (const State& state : task.model.graph.state) {
    if (!NeedsCheckpoint(state)) unobserved.insert(state.name);
  }
  for (const v1::Phase phase :
       {v1::INITIAL_STATE, v1::GRADIENT, v1::PARAMETER, v1::OPTIMIZER_STATE}) {
    const std::string prefix = absl::StrCat(step, "/", v1::Phase_Name(phase), "/");
    for (auto next = arrays.lower_bound(prefix);
         next != arrays.end() && next->first.starts_with(prefix); ++next) {
      const auto& [key, array] = *next;
      if (array.stored.dtype != "F64" || array.stored.elements() != 1 + kSketchSize)
        return BadInput(key, " is no sketch; record the script again");
      const std::string name = OwnName(task.model.graph, key.substr(prefix.size()));
      if (phase != v1::GRADIENT && unobserved.contains(name)) continue;
      ASSIGN_OR_RETURN(const at::Tensor values, array.Read(0, 1 + kSketchSize));
      const double* numbers = values.const_data_ptr<double>();
      v1::Observation::Subject& subject = *observation.add_subjects();
      subject.set_phase(phase);
      subject.set_tensor(name);
      observation.add_fingerprints(0);
      observation.add_norms(numbers[0]);
      observation.add_sketches()->mutable_sums()->Assign(numbers + 1, numbers + 1 + kSketchSize);
    }
  }
  if (observation.subjects_size() > 0) return absl::OkStatus();
  return BadInput(kSketchesFile, " has nothing of step ", step, "; record the script again");
}

absl::StatusOr<v1::Recording> ReadFacts(const Task& task, const Json& trace) {
  v1::Recording facts;
  v1::JobSpec::Precision precision = {};
  const std::string name = trace.at("precision");
  if (!v1::JobSpec::Precision_Parse(absl::AsciiStrToUpper(name), &precision))
    return BadInput("the precision ", name, " is unknown");
  facts.set_precision(precision);
  if (std::ranges::any_of(task.model.graph.nodes, DrawsInTraining))
    facts.set_randomness("the job's model");
  if (trace.at("draws_random_numbers").get<bool>()) facts.set_randomness("the script");
  if (const Json& split = trace.at("replicas_differ"); !split.is_null()) {
    v1::Phase phase = {};
    v1::Phase_Parse(split.at("phase").get<std::string>(), &phase);
    v1::Difference& difference = *facts.mutable_replicas_differ();
    difference.set_step(split.at("step").get<int>());
    difference.set_phase(phase);
    difference.set_tensor(OwnName(task.model.graph, split.at("tensor")));
    difference.set_rank(split.at("rank").get<int>());
  }
  return facts;
}

absl::Status CheckAdapter(const Task& task, const std::map<std::string, Array>& sketches) {
  const bool has_adapter = std::ranges::any_of(
      sketches, [](const auto& entry) { return entry.first.ends_with(kLoraA); });
  // An exported model may have such layers of its own.
  const bool takes_adapter = std::ranges::any_of(
      task.model.graph.state, [](const State& state) { return state.name.ends_with(kLoraA); });
  if (has_adapter == takes_adapter) return absl::OkStatus();
  return BadInput(has_adapter
                      ? "its model has a LoRA adapter; give the job the same one in model.lora"
                      : "its model has no LoRA adapter; remove model.lora");
}

// Adds what lets each step be judged alone, if the trace has that.
absl::Status ReadSingleSteps(const Task& task, const Json& trace, const Inputs& inputs,
                             v1::Recording& facts) {
  const int steps = std::min(trace.value("steps_with_weights", 0), task.spec.steps());
  if (steps <= 0 || !facts.randomness().empty()) return absl::OkStatus();
  facts.set_steps_with_weights(steps);
  for (int step = 2; step <= steps; ++step)
    RETURN_IF_ERROR(WeightsBefore(step, task.model, inputs, task.spec.recorded()).status());
  return CheckUpdates(task, inputs, facts);
}

absl::StatusOr<std::vector<v1::Report>> Read(const Task& task, const Json& trace,
                                             const std::map<std::string, Array>& sketches,
                                             const Inputs& inputs) {
  if (const int version = trace.at("format_version");
      version < 1 || version > kTraceFormatVersion) {
    return BadInput("it has format version ", version, ", and this release reads versions 1 to ",
                    kTraceFormatVersion, "; upgrade Lockstep");
  }
  RETURN_IF_ERROR(CheckAdapter(task, sketches));
  const Json& steps = trace.at("steps");
  if (std::ssize(steps) < task.spec.steps())
    return BadInput("it has ", steps.size(), " steps, but steps is ", task.spec.steps());
  std::vector<v1::Report> reports(task.spec.steps() + 1);
  v1::Readiness& ready = *reports[0].mutable_ready();
  ready.set_steps(task.spec.steps());
  ready.set_arithmetic(task.spec.arithmetic());
  ASSIGN_OR_RETURN(*ready.mutable_recording(), ReadFacts(task, trace));
  RETURN_IF_ERROR(ReadSketches(task, sketches, 0, *reports[0].add_observations()));
  for (int step = 1; step <= task.spec.steps(); ++step) {
    const Json& entry = steps.at(step - 1);
    RETURN_IF_ERROR(CheckStep(task, step, entry.at("rows"), trace.at("sync_batch_norm")));
    const std::vector<int64_t> targets = entry.at("targets");
    if (std::ranges::adjacent_find(targets, std::not_equal_to()) != targets.end())
      ready.mutable_recording()->add_uneven_steps(step);
    RETURN_IF_ERROR(ReadSketches(task, sketches, step, *reports[step].add_observations()));
    v1::StepMetrics& metrics = *reports[step].add_metrics();
    metrics.set_step(step);
    metrics.set_samples(task.spec.batch_size());
    metrics.set_lr(entry.at("lr").get<double>());
    if (entry.contains("loss")) metrics.set_loss(entry.at("loss").get<double>());
  }
  RETURN_IF_ERROR(ReadSingleSteps(task, trace, inputs, *ready.mutable_recording()));
  return reports;
}

}  // namespace

absl::StatusOr<std::vector<v1::Report>> ReadTrace(const Task& task, const Inputs& inputs) {
  const std::string& folder = task.spec.recorded();
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(FileOfTrace(folder, kTraceFile)));
  ASSIGN_OR_RETURN(const Json trace, file.ReadJson());
  ASSIGN_OR_RETURN(const InputFile sums, inputs.Open(FileOfTrace(folder, kSketchesFile)));
  ASSIGN_OR_RETURN(const auto sketches, OpenSafetensors(sums));
  try {
    return Within("recorded: " + folder, Read(task, trace, sketches, inputs));
  } catch (const Json::exception& error) {
    return BadInput(file.name, " is not as lockstep.Recorder writes it: ", error.what());
  }
}

}  // namespace lockstep
