// Comparisons whose runs do not train. A test says what each run observes, and the real code under
// coordinator/verdict judges that.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "common/spec/job_plan.h"
#include "common/spec/job_state.h"
#include "coordinator/verdict/verdicts.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {

struct FakeTensor {
  v1::Phase phase;
  std::string name;
  std::vector<double> values;
};

// One step of a run. A sound run has these tensors, whose norms are easy to work with. Its two
// gradients have the norms 5 and 12, and 13 together.
struct FakeStep {
  explicit FakeStep(int step) : number(step) {
    if (step == 0) {
      tensors = {{v1::INITIAL_STATE, "w", {1, 2}}};
      return;
    }
    tensors = {{v1::BATCH, "x", {1.0 * step}}, {v1::LOSS, "loss", {2}},
               {v1::GRADIENT, "b", {3, 4}},    {v1::GRADIENT, "a", {0, 12}},
               {v1::NORM, "grad_norm", {13}},  {v1::PARAMETER, "w", {6, 8}}};
  }

  // A tensor's sketch is its values, so that distances are exact.
  v1::Observation Observation(bool has_fingerprints = true) const {
    v1::Observation observation;
    observation.set_step(number);
    for (const FakeTensor& tensor : tensors) {
      v1::Observation::Subject& subject = *observation.add_subjects();
      subject.set_phase(tensor.phase);
      subject.set_tensor(tensor.name);
      double squares = 0;
      for (const double value : tensor.values) squares += value * value;
      observation.add_fingerprints(has_fingerprints ? absl::HashOf(tensor.values) : 0);
      observation.add_norms(std::sqrt(squares));
      observation.add_sketches()->mutable_sums()->Assign(tensor.values.begin(),
                                                         tensor.values.end());
    }
    return observation;
  }

  int number;
  std::vector<FakeTensor> tensors;
  double lr = 0.1;
};

// How a run differs from a sound one.
using Deviation = std::function<void(FakeStep&)>;

inline void Sound(FakeStep&) {}

// From step `from` on, multiplies the tensor `name` of a phase, or all its tensors, by `factor`.
inline Deviation Scaled(int from, v1::Phase phase, double factor, const std::string& name = "") {
  return [=](FakeStep& step) {
    for (FakeTensor& tensor : step.tensors) {
      if (step.number < from || tensor.phase != phase || (!name.empty() && tensor.name != name))
        continue;
      for (double& value : tensor.values) value *= factor;
    }
  };
}

// Makes the gradient "b" off by the fraction `error` from step `from` on.
inline Deviation GradientOff(double error, int from = 1) {
  return Scaled(from, v1::GRADIENT, 1 + error, "b");
}

class TestWithComparison : public TestWithStores {
 protected:
  // Queues a comparison with one candidate, which is named "c". `candidate` and `changes` are
  // fields of the candidate and of the job. Each run takes 4 steps unless they say otherwise.
  void Submit(const std::string& candidate, const std::string& changes = "") {
    auto spec = Parse<v1::JobSpec>(absl::StrCat(
        "model { layers { linear { in_features: 2 out_features: 2 } } } loss { mse {} } ",
        "data { synthetic { samples: 64 shape: 2 } } optimizer { sgd { lr: 0.1 } } ",
        "batch_size: 12 steps: 4 compare { candidates { name: 'c' ", candidate, " } }"));
    spec.MergeFrom(Parse<v1::JobSpec>(changes));
    active_ = {};
    active_.job.set_id(absl::StrCat("j", ++jobs_));
    *active_.job.mutable_spec() = spec;
    const JobPlan plan = PlanJob(spec).value();
    for (const v1::JobSpec& resolved : plan.runs) {
      v1::Run& run = *active_.job.add_runs();
      run.set_name(resolved.name());
      run.set_state(v1::QUEUED);
      *run.mutable_spec() = resolved;
    }
    ASSERT_OK(stores_.jobs().Insert(active_, ""));
  }

  // Lets a queued run or probe succeed, and then advances the verdicts as the cluster would.
  // `report` has further fields of its report, such as operator traces.
  void Finish(const std::string& name, const Deviation& deviation = Sound,
              const std::string& report = "") {
    Train(name, deviation, report);
    ASSERT_OK(AdvanceVerdicts(active_, stores_));
  }

  // The same without advancing the verdicts.
  void Train(const std::string& name, const Deviation& deviation = Sound,
             const std::string& report = "") {
    ASSERT_EQ(RunNamed(name).state(), v1::QUEUED) << name;
    TrainUpTo(RunNamed(name).spec().steps(), name, deviation, report);
    RunNamed(name).set_state(v1::SUCCEEDED);
  }

  // Lets a run take its steps from the first to `last`, again if it has taken them before.
  void TrainUpTo(int last, const std::string& name, const Deviation& deviation = Sound,
                 const std::string& report = "") {
    v1::Run& run = RunNamed(name);
    const bool is_script = run.spec().has_recorded();
    auto whole = Parse<v1::Report>(report);
    for (int number = 0; number <= last; ++number) {
      FakeStep step(number);
      // A script's trace has no batches, losses or norms.
      std::erase_if(step.tensors, [&](const FakeTensor& tensor) {
        const v1::Phase phase = tensor.phase;
        return is_script && (phase == v1::BATCH || phase == v1::LOSS || phase == v1::NORM);
      });
      deviation(step);
      *whole.add_observations() = step.Observation(/*has_fingerprints=*/!is_script);
      if (number == 0) continue;
      v1::StepMetrics& metrics = *whole.add_metrics();
      metrics.set_step(number);
      metrics.set_lr(step.lr);
    }
    run.set_state(v1::RUNNING);
    run.set_attempts(run.attempts() + 1);
    run.set_step(last);
    if (!run.has_mesh()) *run.mutable_mesh() = run.spec().mesh();
    ASSERT_OK(AddReport(active_, FindRun(active_.job, name).value(), whole));
  }

  void Fail(const std::string& name, const std::string& cause) {
    RunNamed(name).set_state(v1::FAILED);
    RunNamed(name).set_interruption(cause);
    ASSERT_OK(AdvanceVerdicts(active_, stores_));
  }

  // Commits a checkpoint of one of the user's runs.
  void Save(const std::string& name, int step) {
    SavedCheckpoint saved;
    saved.manifest.set_step(step);
    saved.summary.set_step(step);
    RunNamed(name).set_checkpoint_step(step);
    ASSERT_OK(
        stores_.CommitCheckpoint(active_, FindRun(active_.job, name).value(), saved, /*keep=*/1)
            .status());
  }

  // Returns the names of the runs and probes that have yet to be trained.
  std::vector<std::string> Queued() const {
    std::vector<std::string> names;
    for (const v1::Run& run : active_.job.runs()) {
      if (run.state() == v1::QUEUED) names.push_back(run.name());
    }
    return names;
  }

  v1::Run& RunNamed(const std::string& name) {
    return *active_.job.mutable_runs(FindRun(active_.job, name).value());
  }
  const v1::Run& candidate() const { return active_.job.runs(1); }
  const v1::Difference& difference() const { return candidate().first_difference(); }
  // Returns the place of the first difference, such as "2 GRADIENT b".
  std::string Where() const {
    return absl::StrCat(difference().step(), " ", v1::Phase_Name(difference().phase()), " ",
                        difference().tensor());
  }

  ActiveJob active_;

 private:
  int jobs_ = 0;
};

}  // namespace lockstep
