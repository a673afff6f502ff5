#include "coordinator/verdict/judge_script.h"

#include "common/spec/run_spec.h"
#include "common/spec/sketched_steps.h"
#include "common/status.h"
#include "coordinator/verdict/explain.h"

namespace lockstep {
namespace {

// Readers of the reference's twin and of the script, which stand at the same step.
struct ScriptStep {
  ObservationReader twin;
  ObservationReader script;
};

absl::StatusOr<ScriptStep> ReadScriptStep(Comparison& comparison, int step) {
  ScriptStep both = {comparison.ReadReference(comparison.Twin(kReferenceRun)),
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
      "For a verdict, record it with the model and its float inputs in fp64.";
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

}  // namespace

absl::Status JudgeScript(Comparison& comparison) {
  if (comparison.candidate().state() == v1::FAILED) return comparison.GiveVerdictOfFailure({});
  if (!comparison.AreBothDone()) return absl::OkStatus();
  const v1::Recording recording = comparison.candidate().recording();
  if (recording.has_replicas_differ()) return ReportUnequalReplicas(comparison);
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
