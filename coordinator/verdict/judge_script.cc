#include "coordinator/verdict/judge_script.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/spec/run_spec.h"
#include "common/spec/sketched_steps.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/verdict/explain.h"
#include "coordinator/verdict/script_steps.h"

namespace lockstep {
namespace {

// Returns the index of the run in fp64 against which the script is judged.
int TwinOfScript(Comparison& comparison) {
  return comparison.candidate().recording().steps_with_weights() > 0
             ? comparison.RepeatScript("/twin", v1::Probe::TWIN)
             : comparison.Twin(kReferenceRun);
}

// Readers of that twin and of the script, which stand at the same step.
struct ScriptStep {
  ObservationReader twin;
  ObservationReader script;
};

absl::StatusOr<ScriptStep> ReadScriptStep(Comparison& comparison, int step) {
  ScriptStep both = {comparison.ReadReference(TwinOfScript(comparison)),
                     comparison.Read(comparison.candidate_index())};
  RETURN_IF_ERROR(both.twin.Seek(step));
  RETURN_IF_ERROR(both.script.Seek(step));
  return both;
}

// Returns the script's learning rate in a step divided by the job's, or 1 if either is unknown.
absl::StatusOr<double> LearningRateRatio(const Comparison& comparison, int step) {
  const auto metrics = [&](int run) {
    return comparison.results().ListMetrics(comparison.active().job.id(), run, step - 1, 1);
  };
  ASSIGN_OR_RETURN(const auto ours, metrics(kReferenceRun));
  ASSIGN_OR_RETURN(const auto theirs, metrics(comparison.candidate_index()));
  if (step == 0 || ours.items.empty() || theirs.items.empty()) return 1.0;
  return theirs.items[0].lr() / ours.items[0].lr();
}

absl::Status ReportDivergedScript(Comparison& comparison, const std::string& reason,
                                  v1::Difference difference) {
  ASSIGN_OR_RETURN(const ScriptStep at, ReadScriptStep(comparison, difference.step()));
  ASSIGN_OR_RETURN(const double lr_ratio, LearningRateRatio(comparison, difference.step()));
  ExplainScript(comparison.candidate().recording(), at.twin, at.script, lr_ratio, difference);
  return comparison.GiveVerdict(v1::DIVERGED, reason, difference);
}

absl::Status ReportUnequalReplicas(Comparison& comparison) {
  v1::Difference difference = comparison.candidate().recording().replicas_differ();
  const char* suspect = difference.phase() == v1::INITIAL_STATE
                            ? "how the ranks get their first weights."
                        : difference.phase() == v1::GRADIENT
                            ? "whether the gradients are reduced, and clipped by one norm."
                            : "what changes it on one rank alone.";
  AddExplanation(difference,
                 absl::StrCat("Rank ", difference.rank(),
                              " holds a different value than rank 0, so look at ", suspect),
                 v1::Difference::ONE_SHARD);
  return comparison.GiveVerdict(v1::DIVERGED, "The script's ranks do not hold the same model.",
                                difference);
}

// In the three functions below, `first` is where the script first leaves the reference itself. A
// verdict other than DIVERGED shows that as its first difference.

absl::Status JudgeRandomScript(Comparison& comparison, const std::optional<v1::Difference>& first) {
  ASSIGN_OR_RETURN(const ScriptStep at, ReadScriptStep(comparison, 1));
  v1::Difference difference = first.value_or(v1::Difference());
  if (const std::optional<double> ratio = ConstantRatio(at.twin, at.script, 0.25))
    AddExplanation(difference, RatioText(*ratio), v1::Difference::CONSTANT_RATIO);
  return comparison.GiveVerdict(
      v1::INCONCLUSIVE,
      absl::StrCat("As ", comparison.candidate().recording().randomness(),
                   " draws random numbers, the two cannot agree. "
                   "For a verdict, set dropout to 0 in the script and in the job's model."),
      difference);
}

absl::Status JudgeLowPrecisionScript(Comparison& comparison,
                                     const std::optional<v1::Difference>& first) {
  constexpr char kAdvice[] =
      "For a verdict, record it in fp64, or in fp32 with this release and no warning from the "
      "recorder.";
  ASSIGN_OR_RETURN(const ScriptStep at, ReadScriptStep(comparison, 1));
  if (const std::optional<v1::Difference> fault = ScaledOrMissingGradient(at.twin, at.script)) {
    return ReportDivergedScript(
        comparison, "The script is off in a way that rounding does not explain.", *fault);
  }

  const v1::JobSpec::Precision ours = comparison.reference().spec().precision();
  const v1::JobSpec::Precision theirs = comparison.candidate().recording().precision();
  const std::string precision = PrecisionText(theirs);
  if (ours != theirs) {
    return comparison.GiveVerdict(
        v1::INCONCLUSIVE,
        absl::StrCat("The script computes in ", precision, " and the job in ", PrecisionText(ours),
                     "; with `precision: ", precision, "`, more faults would be named. ", kAdvice),
        first);
  }
  ASSIGN_OR_RETURN(const std::optional<v1::Difference> gross,
                   FirstGrossDifference(comparison.ReadReference(comparison.Twin(kReferenceRun)),
                                        comparison.ReadReference(kReferenceRun),
                                        comparison.Read(comparison.candidate_index()),
                                        /*floor=*/theirs == v1::JobSpec::FP32 ? 0.05 : 0.4));
  if (gross) {
    return ReportDivergedScript(
        comparison, "The script is further off than rounding in " + precision + " explains.",
        *gross);
  }
  return comparison.GiveVerdict(v1::INCONCLUSIVE,
                                absl::StrCat("The script shows no gross fault, but in ", precision,
                                             " rounding can hide a small one. ", kAdvice),
                                first);
}

absl::Status JudgeFp64Script(Comparison& comparison, std::optional<v1::Difference> first) {
  const int script = comparison.candidate_index();
  ASSIGN_OR_RETURN(const std::optional<Agreement> agreement, comparison.CompareInFp64(script));
  if (!agreement) return absl::OkStatus();
  if (agreement->difference) {
    return ReportDivergedScript(
        comparison, "The script differs from the reference in fp64, where rounding does not show.",
        *agreement->difference);
  }
  for (int step = 1; !first && step <= kTwinSteps; ++step) {
    ASSIGN_OR_RETURN(
        first, DifferenceInStep(step, comparison.ReadReference(comparison.Twin(kReferenceRun)),
                                comparison.Read(script), v1::GRADIENT));
  }
  return comparison.GiveVerdictOfAgreement("The script and the reference round differently",
                                           *agreement, first);
}

// Judges each step that the probes took from the script's weights.
absl::StatusOr<std::vector<ScriptStepResult>> JudgeScriptSteps(Comparison& comparison,
                                                               int fp32_twin,
                                                               const std::vector<int>& nudged) {
  std::vector<ScriptStepResult> results;
  for (int step = 1; step <= comparison.candidate().recording().steps_with_weights(); ++step) {
    ASSIGN_OR_RETURN(const ScriptStep at, ReadScriptStep(comparison, step));
    std::vector others = {comparison.ReadReference(fp32_twin)};
    for (const int probe : nudged) others.push_back(comparison.ReadReference(probe));
    for (ObservationReader& other : others) RETURN_IF_ERROR(other.Seek(step));
    results.push_back(
        JudgeScriptStep(step, at.twin, others[0], at.script, std::span(others).subspan(1)));
  }
  return results;
}

absl::Status GiveVerdictOfScriptSteps(Comparison& comparison,
                                      const std::vector<ScriptStepResult>& steps) {
  constexpr double kGrossError = 0.05;
  constexpr char kInFp64[] = "record it with the model and its float inputs in fp64.";
  const v1::Recording recording = comparison.candidate().recording();
  std::vector<v1::Difference> outliers;
  std::vector<double> tolerances;
  v1::Twin twin;
  twin.set_steps(0);
  for (const ScriptStepResult& step : steps) {
    if (step.difference) outliers.push_back(*step.difference);
    tolerances.push_back(step.tolerance);
    if (!outliers.empty()) continue;
    twin.set_steps(twin.steps() + 1);
    twin.set_worst_distance(std::max(twin.worst_distance(), step.worst_distance));
  }
  comparison.SetTwin(twin);

  // A kink that the nudges have missed can spoil one step, though not by much.
  const bool has_wrong_gradients =
      outliers.size() > 1 || (outliers.size() == 1 && !(outliers[0].distance() < kGrossError));
  if (recording.has_update_differs() &&
      (!has_wrong_gradients || recording.update_differs().step() < outliers[0].step())) {
    return ReportDivergedScript(comparison,
                                "The script's weights do not change as the job's optimizer would "
                                "change them, given the script's own gradients.",
                                recording.update_differs());
  }
  if (has_wrong_gradients) {
    return ReportDivergedScript(
        comparison,
        absl::StrCat("In ", outliers.size(), " of ", Counted(std::ssize(steps), "step"),
                     ", each taken from its own weights, the script's gradients are further off "
                     "than rounding in fp32 explains."),
        outliers[0]);
  }
  if (!outliers.empty()) {
    return comparison.GiveVerdict(
        v1::INCONCLUSIVE,
        absl::StrCat("The script's gradients are a little off in one step alone, as a kink such as "
                     "ReLU's can also cause. For a verdict, ",
                     kInFp64),
        outliers[0]);
  }

  ASSIGN_OR_RETURN(const std::optional<v1::Difference> first,
                   DifferenceInStep(1, comparison.ReadReference(TwinOfScript(comparison)),
                                    comparison.Read(comparison.candidate_index()), v1::GRADIENT));
  // A fault must show in two steps.
  std::ranges::sort(tolerances);
  const double fault = tolerances[std::min<size_t>(1, tolerances.size() - 1)];
  if (!(fault < kGrossError) || !recording.unjudged_update().empty()) {
    return comparison.GiveVerdict(
        v1::INCONCLUSIVE,
        absl::StrCat(
            "The script shows no fault, but in fp32 ",
            recording.unjudged_update().empty()
                ? "the model amplifies rounding enough to hide one"
                : "its updates cannot be judged, because of " + recording.unjudged_update(),
            ". For a verdict, ", kInFp64),
        first);
  }
  ASSIGN_OR_RETURN(
      const std::optional<v1::Difference> sudden,
      FirstSuddenDifference(comparison.ReadReference(kReferenceRun),
                            comparison.Read(comparison.candidate_index()), twin.steps()));
  if (sudden) {
    return comparison.GiveVerdict(
        v1::INCONCLUSIVE,
        absl::StrCat("The script is right in the ", Counted(twin.steps(), "step"),
                     " for which the trace has its weights, but its gradients leave the "
                     "reference's abruptly in step ",
                     sudden->step(), ". For a verdict on that step, ", kInFp64),
        sudden);
  }
  return comparison.GiveEquivalent(
      absl::StrFormat("Over steps 1 to %d, each taken from the script's own weights, its gradients "
                      "are within %.1e of those in fp64, which rounding in fp32 explains. Its "
                      "updates are those of the job's optimizer.",
                      twin.steps(), twin.worst_distance()),
      fault, "in any gradient, if it lasts over those steps", first);
}

absl::Status JudgeFp32Script(Comparison& comparison) {
  const int twin = TwinOfScript(comparison);
  const int fp32_twin = comparison.RepeatScript("/fp32 twin", v1::Probe::FP32_TWIN);
  std::vector<int> nudged;
  // The nudged twins are needed only if the gradients seem off without them.
  while (true) {
    std::vector<int> probes = {twin, fp32_twin};
    probes.insert(probes.end(), nudged.begin(), nudged.end());
    if (std::ranges::any_of(probes, std::bind_front(&Comparison::IsPending, &comparison)))
      return absl::OkStatus();
    for (const int probe : probes) {
      if (!comparison.HasFailed(probe)) continue;
      return comparison.GiveVerdict(
          v1::INCONCLUSIVE, comparison.FailureOf(probe) + ". Give a model that runs in fp64.", {});
    }
    ASSIGN_OR_RETURN(const auto steps, JudgeScriptSteps(comparison, fp32_twin, nudged));
    const auto is_off = [](const ScriptStepResult& step) { return step.difference.has_value(); };
    if (!nudged.empty() || std::ranges::none_of(steps, is_off))
      return GiveVerdictOfScriptSteps(comparison, steps);
    nudged = {comparison.RepeatScript("/nudged twin", v1::Probe::NUDGED_TWIN, kKinkNudge),
              comparison.RepeatScript("/twin nudged back", v1::Probe::NUDGED_TWIN, -kKinkNudge)};
  }
}

}  // namespace

absl::Status JudgeScript(Comparison& comparison) {
  if (comparison.candidate().state() == v1::FAILED) return comparison.GiveVerdictOfFailure({});
  if (!comparison.AreBothDone()) return absl::OkStatus();
  const v1::Recording recording = comparison.candidate().recording();
  if (recording.has_replicas_differ()) return ReportUnequalReplicas(comparison);
  if (recording.steps_with_weights() > 0) return JudgeFp32Script(comparison);
  const int twin = comparison.Twin(kReferenceRun);
  if (comparison.IsPending(twin)) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      const Agreement with_reference,
      CompareTwins(comparison.ReadReference(kReferenceRun),
                   comparison.Read(comparison.candidate_index()), /*is_recorded=*/true));
  const std::optional<v1::Difference>& first = with_reference.difference;
  if (comparison.HasFailed(twin)) {
    return comparison.GiveVerdict(
        v1::INCONCLUSIVE, comparison.FailureOf(twin) + ". Give a model that runs in fp64.", first);
  }
  if (!recording.randomness().empty()) return JudgeRandomScript(comparison, first);
  if (recording.precision() != v1::JobSpec::FP64) return JudgeLowPrecisionScript(comparison, first);
  return JudgeFp64Script(comparison, first);
}

}  // namespace lockstep
