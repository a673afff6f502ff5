#include "coordinator/verdict/judge_run.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/spec/job_plan.h"
#include "common/status.h"
#include "coordinator/verdict/explain.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

// Two runs that differ. They are the reference and the candidate, or their twins.
struct DivergedPair {
  int reference;
  int candidate;
  ExpectedMatch match;
};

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

// Explains a difference, by replays where they can tell more than the observations. Returns false
// while a replay is pending.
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

  v1::Probe probe;
  probe.set_kind(v1::Probe::REPLAY);
  probe.set_phase(difference.phase());
  probe.set_tensor(difference.tensor());
  // The reference's replay measures the pieces that the candidate's ranks hold, so it runs second.
  const int first = comparison.Replay("replay", pair.candidate, step, probe);
  if (comparison.IsPending(first)) return false;
  const std::string& job = comparison.active().job.id();
  ASSIGN_OR_RETURN(const auto their_traces, comparison.results().GetOperatorTraces(job, first));
  for (const v1::Checkpoint::Piece& piece : PiecesOf(their_traces)) *probe.add_pieces() = piece;
  const int last = comparison.HasFailed(first)
                       ? first
                       : comparison.Replay("replay of the reference", pair.reference, step, probe);
  if (comparison.IsPending(last)) return false;
  if (comparison.HasFailed(last)) {
    ExplainByObservations(ours, theirs, difference);
    AddExplanation(difference, "No operator can be named, as " + comparison.FailureOf(last) + ".");
    return true;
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
  return true;
}

// Gives the verdict DIVERGED once the difference is explained. `reason` says why that is a fault,
// and is used unless the job itself asks for the difference.
absl::Status ReportDivergedRun(Comparison& comparison, const DivergedPair& pair,
                               const std::string& reason, v1::Difference difference) {
  ASSIGN_OR_RETURN(const bool is_explained, TryToExplain(comparison, pair, difference));
  if (!is_explained) return absl::OkStatus();
  const std::vector<std::string> causes =
      CausesInJob(comparison.reference(), comparison.candidate(), difference);
  // A difference that a replay does not repeat is a device's fault, whatever the job asks for.
  if (causes.empty() || difference.pattern() == v1::Difference::NOT_REPRODUCED)
    return comparison.GiveVerdict(v1::DIVERGED, reason, difference);
  if (!difference.pattern()) {
    difference.set_pattern(v1::Difference::BY_CONSTRUCTION);
    // There is no fault to look for, so only a named operator is worth a sentence.
    if (!difference.has_operator_()) difference.clear_explanation();
  }
  return comparison.GiveVerdict(v1::DIVERGED,
                                absl::StrCat("The job asks for runs that differ by construction (",
                                             absl::StrJoin(causes, ", "), ")."),
                                difference);
}

// `why` says why the runs round differently, and `bits` is where their bits first differ.
absl::Status JudgeByTwins(Comparison& comparison, const std::string& why,
                          const v1::Difference& bits) {
  const int candidate = comparison.candidate_index();
  const int our_twin = comparison.Twin(kReferenceRun);
  const int their_twin = comparison.Twin(candidate);
  if (comparison.IsPending(our_twin) || comparison.IsPending(their_twin)) return absl::OkStatus();
  for (const int twin : {our_twin, their_twin}) {
    if (!comparison.HasFailed(twin)) continue;
    return comparison.GiveVerdict(
        v1::INCONCLUSIVE,
        why + ", and " + comparison.FailureOf(twin) +
            ". Give both runs the same cut, precision and reduction, or a model that runs in fp64.",
        bits);
  }

  ASSIGN_OR_RETURN(const std::optional<Agreement> agreement, comparison.CompareInFp64(their_twin));
  if (!agreement) return absl::OkStatus();
  const v1::JobSpec& ours = comparison.reference().spec();
  const v1::JobSpec& theirs = comparison.candidate().spec();
  if (agreement->difference) {
    const bool has_same_cut =
        google::protobuf::util::MessageDifferencer::Equals(ours.cut(), theirs.cut());
    return ReportDivergedRun(
        comparison,
        {our_twin, their_twin, has_same_cut ? ExpectedMatch::kTiles : ExpectedMatch::kWholeTensors},
        why + ", but they differ in fp64 too, where rounding does not show.",
        *agreement->difference);
  }

  // The twins cover only the first steps, but the runs' batches can be compared at every step. An
  // fp64 run reads float inputs in fp64, so its batches have other bits than a narrower run's.
  const bool reads_alike =
      (ours.precision() == v1::JobSpec::FP64) == (theirs.precision() == v1::JobSpec::FP64);
  if (reads_alike || ours.steps() != theirs.steps()) {
    ASSIGN_OR_RETURN(const std::optional<v1::Difference> samples,
                     comparison.FirstDifference(/*in_batch=*/true));
    if (samples) {
      return ReportDivergedRun(comparison, {kReferenceRun, candidate, ExpectedMatch::kBits},
                               why + ", but their batches differ too.", *samples);
    }
  }
  return comparison.GiveVerdictOfAgreement(why, *agreement, bits);
}

}  // namespace

absl::Status JudgeRun(Comparison& comparison) {
  const int candidate = comparison.candidate_index();
  ASSIGN_OR_RETURN(const std::optional<v1::Difference> bits,
                   comparison.FirstDifference(/*in_batch=*/false));
  if (!bits) {
    if (comparison.candidate().fingerprint() != comparison.reference().fingerprint())
      return absl::DataLossError("the final states differ, but no observation does");
    return comparison.GiveVerdict(v1::IDENTICAL,
                                  "Every tensor has the reference's bits at every step.", {});
  }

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
