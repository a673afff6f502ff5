#include "coordinator/verdict/judge_run.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/spec/job_plan.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/verdict/explain.h"
#include "coordinator/verdict/routing.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

// Two runs that differ. They are the reference and the candidate, or twins of them.
struct DivergedPair {
  int reference;
  int candidate;
  ExpectedMatch match;
};

// Whether the candidate has ended, and the reference has no step left to compare with it.
bool AreAllStepsCompared(const Comparison& comparison) {
  if (comparison.candidate().state() != v1::FAILED) return comparison.AreBothDone();
  return comparison.reference().state() == v1::SUCCEEDED ||
         comparison.reference().step() > comparison.candidate().step();
}

// Returns the job's fields that make the two runs different trainings, and that can have caused
// this difference.
std::vector<std::string> CausesInJob(const v1::Run& reference, const v1::Run& candidate,
                                     const v1::Difference& difference) {
  const v1::JobSpec& ours = reference.spec();
  const v1::JobSpec& theirs = candidate.spec();
  std::vector<std::string> fields = TaskDifferences(ours, theirs);
  if (std::pair(difference.step(), difference.phase()) <= std::pair(1, v1::LOSS))
    std::erase(fields, "optimizer");
  // In a step that both runs take, their lengths matter only to a learning rate that decays.
  if (difference.step() <= std::min(ours.steps(), theirs.steps()) &&
      ours.optimizer().schedule().decay() <= v1::Optimizer::Schedule::CONSTANT)
    std::erase(fields, "steps");
  if (ours.cut().data() != theirs.cut().data() && !candidate.cut_dependence().empty())
    fields.push_back("cut.data, as " + candidate.cut_dependence());
  return fields;
}

absl::StatusOr<v1::Probe> ReplayOf(const Comparison& comparison, const DivergedPair& pair,
                                   const v1::Difference& difference) {
  v1::Probe probe;
  probe.set_kind(v1::Probe::REPLAY);
  probe.set_phase(difference.phase());
  probe.set_tensor(difference.tensor());
  const v1::Run& original = comparison.run(pair.candidate);
  if (!original.has_probe()) {
    ASSIGN_OR_RETURN(const auto start, comparison.CheckpointBefore(difference.step()));
    if (start) *probe.mutable_start() = *start;
  } else if (original.probe().has_start()) {
    *probe.mutable_start() = original.probe().start();
    probe.add_single_steps(difference.step());
  }
  return probe;
}

// Explains a difference, by replays where they can tell more than the observations. Returns false
// while a replay is pending. It also does so for a difference that the replays have not repeated,
// as long as a restart of either run may still undo that.
absl::StatusOr<bool> TryToExplain(Comparison& comparison, const DivergedPair& pair,
                                  v1::Difference& difference) {
  const int step = difference.step();
  ObservationReader ours = comparison.Read(pair.reference);
  ObservationReader theirs = comparison.Read(pair.candidate);
  RETURN_IF_ERROR(ours.Seek(step));
  RETURN_IF_ERROR(theirs.Seek(step));
  if (difference.tensor().empty()) {
    RETURN_IF_ERROR(ours.ReduceToDigest());
    RETURN_IF_ERROR(theirs.ReduceToDigest());
  }
  if (difference.phase() < v1::LOSS || ours.ended() || theirs.ended()) {
    ExplainByObservations(ours, theirs, difference);
    return true;
  }

  ASSIGN_OR_RETURN(v1::Probe probe, ReplayOf(comparison, pair, difference));
  // The reference's replay measures the pieces that the candidate's ranks hold, so it runs second.
  const int first =
      comparison.Repeat(comparison.candidate().name() + "/replay", pair.candidate, step, probe);
  if (comparison.IsPending(first)) return false;
  // The first replay may have had to give up its checkpoint.
  probe = comparison.run(first).probe();
  const std::string& job = comparison.active().job.id();
  ASSIGN_OR_RETURN(const auto their_traces, comparison.results().GetOperatorTraces(job, first));
  for (const v1::Checkpoint::Piece& piece : PiecesOf(their_traces)) *probe.add_pieces() = piece;
  const int last = comparison.HasFailed(first)
                       ? first
                       : comparison.Repeat(comparison.run(first).name() + " of the reference",
                                           pair.reference, step, probe);
  if (comparison.IsPending(last)) return false;
  const bool is_settled = pair.match != ExpectedMatch::kBits || comparison.IsSettled(step);
  if (comparison.HasFailed(last)) {
    ExplainByObservations(ours, theirs, difference);
    AddExplanation(difference, "No operator can be named, as " + comparison.FailureOf(last) + ".");
    return is_settled;
  }

  ASSIGN_OR_RETURN(const auto our_traces, comparison.results().GetOperatorTraces(job, last));
  ObservationReader their_replay = comparison.Read(first);
  ObservationReader our_replay = comparison.Read(last);
  RETURN_IF_ERROR(their_replay.Seek(step));
  RETURN_IF_ERROR(our_replay.Seek(step));
  if (difference.tensor().empty()) {
    // Only a digest of the step was kept, so the replays must name the tensor.
    ASSIGN_OR_RETURN(const std::optional<v1::Difference> named,
                     DifferenceInStep(step, our_replay, their_replay, difference.phase()));
    if (named) {
      difference = *named;
    } else {
      RETURN_IF_ERROR(our_replay.ReduceToDigest());
      RETURN_IF_ERROR(their_replay.ReduceToDigest());
    }
  }
  ExplainByReplay({comparison.run(pair.reference), ours, our_replay, our_traces},
                  {comparison.run(pair.candidate), theirs, their_replay, their_traces}, pair.match,
                  difference);
  if (difference.pattern() != v1::Difference::NOT_REPRODUCED) return true;
  if (probe.has_start() && probe.single_steps().empty()) {
    AddExplanation(difference,
                   absl::StrCat("The replay began at the checkpoint of step ", probe.start().step(),
                                ", so the cause may also be a rank's copy of a tensor that had "
                                "gone wrong before that."));
  }
  return is_settled;
}

// Gives the verdict DIVERGED once the difference is explained. `reason` says why that is a fault,
// and is used unless the job itself asks for the difference. `note` follows either.
absl::Status ReportDivergedRun(Comparison& comparison, const DivergedPair& pair,
                               const std::string& reason, v1::Difference difference,
                               std::string_view note = "") {
  ASSIGN_OR_RETURN(const bool is_explained, TryToExplain(comparison, pair, difference));
  if (!is_explained) return absl::OkStatus();
  const std::vector<std::string> causes =
      CausesInJob(comparison.reference(), comparison.candidate(), difference);
  // A difference that a replay does not repeat is a device's fault, whatever the job asks for.
  if (causes.empty() || difference.pattern() == v1::Difference::NOT_REPRODUCED) {
    RETURN_IF_ERROR(ExplainByRouting(comparison.Read(pair.reference),
                                     comparison.Read(pair.candidate), difference));
    return comparison.GiveVerdict(v1::DIVERGED, absl::StrCat(reason, note), difference);
  }
  if (!difference.pattern()) {
    difference.set_pattern(v1::Difference::BY_CONSTRUCTION);
    // There is no fault to look for, so only a named operator is worth a sentence.
    if (!difference.has_operator_()) difference.clear_explanation();
  }
  return comparison.GiveVerdict(v1::DIVERGED,
                                absl::StrCat("The job asks for runs that differ by construction (",
                                             absl::StrJoin(causes, ", "), ").", note),
                                difference);
}

absl::Status ReportDivergedTwins(Comparison& comparison, int ours, int theirs,
                                 const std::string& why, const v1::Difference& difference) {
  const bool has_same_cut = google::protobuf::util::MessageDifferencer::Equals(
      comparison.reference().spec().cut(), comparison.candidate().spec().cut());
  return ReportDivergedRun(
      comparison,
      {ours, theirs, has_same_cut ? ExpectedMatch::kTiles : ExpectedMatch::kWholeTensors},
      why + ", but they differ in fp64 too, where rounding does not show.", difference,
      comparison.run(theirs).probe().has_start()
          ? " Of the later steps only some were tried, so the difference may begin earlier."
          : "");
}

// Twins that agree clear a candidate that has not failed, unless the job asks for a difference that
// may act only in the steps that they did not take.
absl::Status ReportAgreeingTwins(Comparison& comparison, const std::string& why,
                                 const Agreement& agreement, const v1::Difference& bits,
                                 std::string_view note = "") {
  if (comparison.candidate().state() == v1::FAILED) return comparison.GiveVerdictOfFailure(bits);
  const v1::JobSpec& ours = comparison.reference().spec();
  const std::vector<std::string> fields = TaskDifferences(ours, comparison.candidate().spec());
  if (fields.empty() || agreement.twin.steps() == ours.steps()) {
    ASSIGN_OR_RETURN(const std::string routing,
                     RoutingNote(comparison.Read(kReferenceRun),
                                 comparison.Read(comparison.candidate_index()), ours.steps()));
    return comparison.GiveVerdictOfAgreement(why, agreement, bits, absl::StrCat(note, routing));
  }
  comparison.SetTwin(agreement.twin);
  return comparison.GiveVerdict(
      v1::INCONCLUSIVE,
      absl::StrCat(why, ", and the job also asks for runs that differ by construction (",
                   absl::StrJoin(fields, ", "),
                   "). That does not show in the steps that the twins took, but it may in the "
                   "others. Let the runs differ in only one of the two ways.",
                   note),
      bits);
}

// Returns a few evenly spaced steps after `covered`, of which the last is `last`.
std::vector<int> StepsAfter(int covered, int last) {
  constexpr int kMostSteps = 8;
  const int count = std::min(kMostSteps, last - covered);
  std::vector<int> steps;
  for (int64_t i = 1; i <= count; ++i)
    steps.push_back(covered + static_cast<int>(i * (last - covered) / count));
  return steps;
}

// For runs whose twins agree as far as they reach, this tries some of the steps beyond that. Any
// state serves to compare a step, so the late twins take each from the reference's last checkpoint.
// Rounding then has no time to grow, and no other checkpoint has to be kept.
absl::Status JudgeByLateTwins(Comparison& comparison, const std::string& why,
                              const v1::Difference& bits, const Agreement& early) {
  const int length = comparison.reference().spec().steps();
  const bool has_failed = comparison.candidate().state() == v1::FAILED;
  const std::vector<int> steps =
      StepsAfter(early.twin.steps(),
                 has_failed ? std::min(length, comparison.candidate().step() + 1) : length);
  // Probes run under their job's numerics, and workers of release 0.2 cannot take single steps.
  if (steps.empty() || IsOfRelease02(comparison.reference().numerics()) ||
      IsOfRelease02(comparison.candidate().numerics()))
    return ReportAgreeingTwins(comparison, why, early, bits);
  if (comparison.reference().state() != v1::SUCCEEDED) return absl::OkStatus();

  const auto late_twin = [&](int original, const char* purpose, v1::Probe::Kind kind) {
    v1::Probe probe;
    probe.set_kind(kind);
    probe.mutable_start()->set_run(kReferenceRun);
    probe.mutable_start()->set_step(length);
    probe.mutable_single_steps()->Assign(steps.begin(), steps.end());
    return comparison.Repeat(comparison.run(original).name() + purpose, original, steps.back(),
                             probe);
  };
  const auto leave_out = [&](int failed) {
    return ReportAgreeingTwins(
        comparison, why, early, bits,
        " No later step was judged, as " + comparison.FailureOf(failed) + ".");
  };
  const int ours = late_twin(kReferenceRun, "/late twin", v1::Probe::TWIN);
  const int theirs = late_twin(comparison.candidate_index(), "/late twin", v1::Probe::TWIN);
  if (comparison.IsPending(ours) || comparison.IsPending(theirs)) return absl::OkStatus();
  if (comparison.HasFailed(ours)) return leave_out(ours);
  if (comparison.HasFailed(theirs)) {
    if (has_failed) return comparison.GiveVerdictOfFailure(bits);
    return comparison.GiveVerdict(
        v1::INCONCLUSIVE,
        why + ", and " + comparison.FailureOf(theirs) + ". The reference's did not fail.", bits);
  }

  ASSIGN_OR_RETURN(Agreement agreement, CompareSingleSteps(early, steps, comparison.Read(ours),
                                                           comparison.Read(theirs)));
  if (agreement.difference) {
    const int nudged = late_twin(kReferenceRun, "/nudged late twin", v1::Probe::NUDGED_TWIN);
    if (comparison.IsPending(nudged)) return absl::OkStatus();
    if (!comparison.HasFailed(nudged)) {
      ASSIGN_OR_RETURN(agreement,
                       CompareSingleSteps(early, steps, comparison.Read(ours),
                                          comparison.Read(theirs), comparison.Read(nudged)));
    }
  }
  return agreement.difference
             ? ReportDivergedTwins(comparison, ours, theirs, why, *agreement.difference)
             : ReportAgreeingTwins(comparison, why, agreement, bits);
}

// The twins cover only some steps, but the runs' batches can be compared at every step.
absl::StatusOr<std::optional<v1::Difference>> FirstOtherBatch(const Comparison& comparison) {
  const v1::JobSpec& ours = comparison.reference().spec();
  const v1::JobSpec& theirs = comparison.candidate().spec();
  // An fp64 run reads float inputs in fp64, so its batches have other bits than a narrower run's.
  const bool reads_alike =
      (ours.precision() == v1::JobSpec::FP64) == (theirs.precision() == v1::JobSpec::FP64);
  if (!reads_alike && ours.steps() == theirs.steps()) return std::nullopt;
  return comparison.FirstDifference(/*in_batch=*/true);
}

// `why` says why the runs round differently, and `bits` is where their bits first differ.
absl::Status JudgeByTwins(Comparison& comparison, const std::string& why,
                          const v1::Difference& bits) {
  const int candidate = comparison.candidate_index();
  const int ours = comparison.Twin(kReferenceRun);
  const int theirs = comparison.Twin(candidate);
  if (comparison.IsPending(ours) || comparison.IsPending(theirs)) return absl::OkStatus();
  std::optional<Agreement> agreement;
  // The candidate's twin may have failed of the very fault that its steps until then show.
  if (!comparison.HasFailed(ours) && comparison.run(theirs).attempts() > 0) {
    ASSIGN_OR_RETURN(agreement, comparison.CompareInFp64(theirs));
    if (!agreement) return absl::OkStatus();
    if (agreement->difference)
      return ReportDivergedTwins(comparison, ours, theirs, why, *agreement->difference);
  }
  ASSIGN_OR_RETURN(const std::optional<v1::Difference> samples, FirstOtherBatch(comparison));
  if (samples) {
    return ReportDivergedRun(comparison, {kReferenceRun, candidate, ExpectedMatch::kBits},
                             why + ", but their batches differ too.", *samples);
  }

  if (!AreAllStepsCompared(comparison)) return absl::OkStatus();
  if (agreement && !comparison.HasFailed(theirs))
    return JudgeByLateTwins(comparison, why, bits, *agreement);
  if (comparison.candidate().state() == v1::FAILED) return comparison.GiveVerdictOfFailure(bits);
  return comparison.GiveVerdict(
      v1::INCONCLUSIVE,
      why + ", and " + comparison.FailureOf(comparison.HasFailed(ours) ? ours : theirs) +
          ". Give both runs the same cut, precision and reduction, or a model that runs in fp64.",
      bits);
}

}  // namespace

absl::Status JudgeRun(Comparison& comparison) {
  const int candidate = comparison.candidate_index();
  ASSIGN_OR_RETURN(const std::optional<v1::Difference> bits,
                   comparison.FirstDifference(/*in_batch=*/false));
  if (!bits) {
    if (!AreAllStepsCompared(comparison)) return absl::OkStatus();
    if (comparison.candidate().state() == v1::FAILED) return comparison.GiveVerdictOfFailure({});
    if (comparison.candidate().fingerprint() != comparison.reference().fingerprint())
      return absl::DataLossError("the final states differ, but no observation does");
    return comparison.GiveVerdict(v1::IDENTICAL,
                                  "Every tensor has the reference's bits at every step.", {});
  }

  // An audit may yet find that a device made the difference, and have the step taken again.
  const bool is_audited =
      comparison.reference().spec().has_audit() || comparison.candidate().spec().has_audit();
  if (is_audited && !comparison.IsSettled(bits->step())) return absl::OkStatus();

  std::vector<std::string> rounding =
      RoundingDifferences(comparison.reference().spec(), comparison.candidate().spec());
  if (comparison.active().record.mixes_numerics()) rounding.emplace_back("numerics");
  if (rounding.empty()) {
    return ReportDivergedRun(comparison, {kReferenceRun, candidate, ExpectedMatch::kBits},
                             "The runs round alike, so rounding cannot explain a difference.",
                             *bits);
  }
  const std::string why =
      absl::StrCat("The runs round differently (", absl::StrJoin(rounding, ", "), ")");
  if (comparison.active().job.spec().compare().require() == v1::Compare::IDENTICAL) {
    return comparison.GiveVerdict(v1::DIVERGED,
                                  why + ", and compare.require allows only equal bits.", bits);
  }
  return JudgeByTwins(comparison, why, *bits);
}

}  // namespace lockstep
