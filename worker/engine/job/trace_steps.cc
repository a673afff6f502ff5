#include "worker/engine/job/trace_steps.h"

#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/formats/trace_folder.h"
#include "common/spec/schedule.h"
#include "common/status.h"

namespace lockstep {
namespace {

using ArraysByName = std::map<std::string, Array>;

absl::StatusOr<ArraysByName> OpenFileOfStep(const Inputs& inputs, const std::string& folder,
                                            int step, const char* content) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(folder, FileOfStep(step, content)));
  return OpenSafetensors(file);
}

// Returns a tensor's entry, under any of its names, or null.
const Array* FindEntry(const ArraysByName& arrays, const std::string& prefix, const State& state) {
  auto found = arrays.find(prefix + state.name);
  for (const std::string& alias : state.aliases) {
    if (found == arrays.end()) found = arrays.find(prefix + alias);
  }
  return found == arrays.end() ? nullptr : &found->second;
}

// Returns a tensor's sample in fp64. It is undefined if the script had no such tensor.
absl::StatusOr<at::Tensor> ReadSample(const ArraysByName& arrays, v1::Phase phase,
                                      const State& state) {
  const Array* array = FindEntry(arrays, v1::Phase_Name(phase) + "/", state);
  if (array == nullptr) return at::Tensor();
  ASSIGN_OR_RETURN(const at::Tensor values, array->Read(0, array->stored.elements()));
  return values.to(at::kDouble);
}

double NormOfSample(const at::Tensor& values) { return values.norm().item<double>(); }

// Follows the sample of one parameter through the script's steps.
class SampledParameter {
 public:
  SampledParameter(const ParameterRule& rule, const UpdateRule& update, at::Tensor weights)
      : rule_(rule), update_(update), weights_(std::move(weights)) {
    for (size_t slot = 0; slot < update.StateNames().size(); ++slot)
      slots_.push_back({at::zeros_like(weights_)});
  }

  bool Fits(const at::Tensor& sample) const {
    return sample.defined() && sample.sizes() == weights_.sizes();
  }

  // Returns how the script's weights `after` a step differ from the right ones, if they do.
  // `gradient` is undefined if the script had none.
  std::optional<v1::Difference> Step(double learning_rate, const at::Tensor& gradient,
                                     const at::Tensor& after) {
    const at::Tensor before = std::exchange(weights_, after);
    const at::Tensor expected = before.clone();
    if (gradient.defined() && before.numel() > 0) {
      update_.Apply({learning_rate * rule_.lr_scale,
                     rule_.weight_decay,
                     ++updates_,
                     {expected},
                     {gradient},
                     slots_});
    }
    const double change = NormOfSample(expected.sub(before));
    const double size = std::max(NormOfSample(before), NormOfSample(expected));
    // An update rounds each weight a few times. Its own error follows that of the optimizer's
    // state, and so the largest update until now. Kernels that take Adam's betas in fp32 are off by
    // 1e-5.
    largest_change_ = std::max(largest_change_, change);
    const double error = NormOfSample(after.sub(expected));
    if (error <= 4 * 0x1p-24 * size + 3e-5 * largest_change_) return std::nullopt;

    v1::Difference difference;
    difference.set_phase(v1::PARAMETER);
    difference.set_pattern(v1::Difference::WRONG_UPDATE);
    if (size > 0) difference.set_distance(error / size);
    difference.set_explanation(
        after.equal(before)
            ? "The script leaves this tensor as it is, so look at which tensors its optimizer has."
        : change == 0 ? "The script changes this tensor, and the job's optimizer would not."
                      : absl::StrFormat("The script's update is off by %.2g of the right one.",
                                        error / change));
    return difference;
  }

 private:
  const ParameterRule& rule_;
  const UpdateRule& update_;
  at::Tensor weights_;
  std::vector<std::vector<at::Tensor>> slots_;
  int64_t updates_ = 0;
  double largest_change_ = 0;
};

}  // namespace

std::string OwnName(const Graph& graph, const std::string& name) {
  const std::string tensor = name.substr(0, name.find('@'));
  for (const State& state : graph.state) {
    if (std::ranges::count(state.aliases, tensor) > 0)
      return state.name + name.substr(tensor.size());
  }
  return name;
}

absl::StatusOr<std::map<int, InitialValue>> WeightsBefore(int step, const Model& model,
                                                          const Inputs& inputs,
                                                          const std::string& folder) {
  // A file has only the parameters that the script trains.
  ArraysByName trained;
  if (step > 1) {
    ASSIGN_OR_RETURN(trained, OpenFileOfStep(inputs, folder, step - 1, "weights"));
  }
  std::map<int, InitialValue> values;
  for (int index = 0; index < std::ssize(model.graph.state); ++index) {
    const State& state = model.graph.state[index];
    if (state.role != State::kParameter) continue;
    const Array* array = FindEntry(trained, "", state);
    if (array != nullptr && array->stored.shape != state.shape)
      return BadInput(array->input.name, " has another shape for ", state.name,
                      "; record the script again");
    values.emplace(index, array == nullptr ? model.initial[index]
                                           : ElementReader(std::bind_front(&Array::Read, *array)));
  }
  return values;
}

absl::Status CheckUpdates(const Task& task, const Inputs& inputs, v1::Recording& recording) {
  const v1::JobSpec& spec = task.spec;
  const std::vector<State>& state = task.model.graph.state;
  if (std::ranges::any_of(state, &State::has_unit_rows))
    recording.set_unjudged_update("the normalisation of the prototypes");
  if (spec.optimizer().has_larc()) recording.set_unjudged_update("optimizer.larc");
  if (spec.optimizer().has_muon()) recording.set_unjudged_update("optimizer.muon");
  if (!recording.unjudged_update().empty()) return absl::OkStatus();

  const std::shared_ptr<const UpdateRule> update = MakeUpdateRule(spec.optimizer());
  ASSIGN_OR_RETURN(ArraysByName samples, OpenFileOfStep(inputs, spec.recorded(), 0, "samples"));
  std::map<int, SampledParameter> parameters;
  for (int index = 0; index < std::ssize(state); ++index) {
    ASSIGN_OR_RETURN(const at::Tensor initial,
                     ReadSample(samples, v1::INITIAL_STATE, state[index]));
    if (initial.defined()) parameters.try_emplace(index, task.rules[index], *update, initial);
  }
  for (int step = 1; step <= spec.steps(); ++step) {
    ASSIGN_OR_RETURN(samples, OpenFileOfStep(inputs, spec.recorded(), step, "samples"));
    const double learning_rate = LearningRate(spec.optimizer(), step, spec.steps());
    for (auto& [index, parameter] : parameters) {
      ASSIGN_OR_RETURN(const at::Tensor gradient, ReadSample(samples, v1::GRADIENT, state[index]));
      ASSIGN_OR_RETURN(const at::Tensor after, ReadSample(samples, v1::PARAMETER, state[index]));
      if (!parameter.Fits(after) || (gradient.defined() && !parameter.Fits(gradient))) {
        return BadInput(FileOfStep(step, "samples"), " has no fitting sample of ",
                        state[index].name, "; record the script again");
      }
      std::optional<v1::Difference> difference = parameter.Step(learning_rate, gradient, after);
      if (!difference) continue;
      difference->set_step(step);
      difference->set_tensor(state[index].name);
      *recording.mutable_update_differs() = *std::move(difference);
      return absl::OkStatus();
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
