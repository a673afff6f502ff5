#include "coordinator/verdict/comparison.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/spec/job_state.h"
#include "common/spec/sketched_steps.h"
#include "common/status.h"
#include "coordinator/verdict/probes.h"

namespace lockstep {
namespace {

// A script's gradients are recorded after clipping, so a run that is compared with one is clipped.
ObservationReader ReaderOf(const v1::Job& job, int run, Stores& stores, bool is_clipped) {
  return ObservationReader(
      [&stores, id = job.id(), run](int step) { return stores.steps().Get(id, run, step); },
      is_clipped ? job.runs(run).spec().optimizer().clip_norm() : 0);
}

v1::Probe ProbeOfKind(v1::Probe::Kind kind) {
  v1::Probe probe;
  probe.set_kind(kind);
  return probe;
}

}  // namespace

ObservationReader Comparison::Read(int index) const {
  return ReaderOf(active_.job, index, stores_, /*is_clipped=*/false);
}

ObservationReader Comparison::ReadReference(int index) const {
  return ReaderOf(active_.job, index, stores_, candidate().spec().has_recorded());
}

absl::StatusOr<std::optional<v1::Difference>> Comparison::FirstDifference(bool in_batch) const {
  ASSIGN_OR_RETURN(const std::optional<int> step,
                   stores_.steps().FirstDifference(active_.job.id(), candidate_, in_batch));
  const int shorter = std::min(reference().spec().steps(), candidate().spec().steps());
  return DifferenceInStep(step.value_or(shorter + 1), Read(kReferenceRun), Read(candidate_),
                          in_batch ? std::optional(v1::BATCH) : std::nullopt);
}

int Comparison::Twin(int original) {
  return FindOrQueueProbe(active_, TwinName(run(original)), original, kTwinSteps,
                          ProbeOfKind(v1::Probe::TWIN));
}

int Comparison::Replay(const std::string& purpose, int original, int step, const v1::Probe& probe) {
  return FindOrQueueProbe(active_, candidate().name() + "/" + purpose, original, step, probe);
}

bool Comparison::IsPending(int probe) const { return !IsFinal(run(probe).state()); }

std::string Comparison::FailureOf(int probe) const {
  return absl::StrCat(run(probe).name(), " failed: ", run(probe).interruption());
}

absl::StatusOr<std::optional<Agreement>> Comparison::CompareInFp64(int other) {
  const bool is_script = candidate().spec().has_recorded();
  const int twin = Twin(kReferenceRun);
  ASSIGN_OR_RETURN(Agreement agreement, CompareTwins(ReadReference(twin), Read(other), is_script));
  // Rounding plays no part in the initial state or the batch.
  if (agreement.difference && agreement.difference->phase() >= v1::LOSS) {
    const int nudged = FindOrQueueProbe(active_, reference().name() + "/nudged twin", kReferenceRun,
                                        kTwinSteps, ProbeOfKind(v1::Probe::NUDGED_TWIN));
    if (IsPending(nudged)) return std::nullopt;
    if (!HasFailed(nudged)) {
      ASSIGN_OR_RETURN(agreement, CompareTwins(ReadReference(twin), Read(other), is_script,
                                               ReadReference(nudged)));
    }
  }
  *active_.job.mutable_runs(candidate_)->mutable_twin() = agreement.twin;
  return agreement;
}

absl::Status Comparison::GiveVerdict(v1::Verdict verdict, const std::string& reason,
                                     const std::optional<v1::Difference>& first_difference) {
  v1::Run& judged = *active_.job.mutable_runs(candidate_);
  judged.set_verdict(verdict);
  judged.set_verdict_reason(reason);
  if (first_difference) *judged.mutable_first_difference() = *first_difference;
  active_.AddEvent(v1::Event::VERDICT_GIVEN, absl::StrCat(v1::Verdict_Name(verdict), ". ", reason),
                   &judged);
  if (verdict == v1::IDENTICAL) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::Distances table,
                   DistancesOf(active_.job, candidate_, /*of_twins=*/false, stores_));
  if (table.are_lower_bounds()) return absl::OkStatus();
  for (const v1::Distances::Row& row : table.rows())
    judged.set_drift(std::max<double>(judged.drift(), std::ranges::max(row.distances())));
  return absl::OkStatus();
}

absl::Status Comparison::GiveVerdictOfAgreement(
    const std::string& why, const Agreement& agreement,
    const std::optional<v1::Difference>& first_difference) {
  if (agreement.twin.steps() == 0) {
    return GiveVerdict(v1::INCONCLUSIVE,
                       why +
                           ", and the model amplifies even fp64's rounding within one step. "
                           "Try a larger batch, or trained weights.",
                       first_difference);
  }
  return GiveVerdict(
      v1::EQUIVALENT,
      absl::StrFormat(
          "%s, and in fp64 they agree within %.1e over steps 1 to %d%s.", why,
          agreement.twin.worst_distance(), agreement.twin.steps(),
          agreement.is_chaotic ? ", after which training amplifies even that rounding" : ""),
      first_difference);
}

absl::StatusOr<v1::Distances> DistancesOf(const v1::Job& job, int candidate, bool of_twins,
                                          Stores& stores) {
  if (candidate == kReferenceRun || job.runs(candidate).has_probe())
    return BadInput("run ", job.runs(candidate).name(), " is not a candidate of a comparison");
  const bool is_script = job.runs(candidate).spec().has_recorded();
  absl::StatusOr<int> ours = kReferenceRun;
  absl::StatusOr<int> theirs = candidate;
  if (of_twins) ours = FindRun(job, TwinName(job.runs(kReferenceRun)));
  if (of_twins && !is_script) theirs = FindRun(job, TwinName(job.runs(candidate)));
  if (!ours.ok() || !theirs.ok()) {
    return absl::FailedPreconditionError(
        "the runs have no twins, which are made only for runs that round differently");
  }
  return MeasureDistances(ReaderOf(job, *ours, stores, is_script),
                          ReaderOf(job, *theirs, stores, /*is_clipped=*/false),
                          job.runs(*ours).spec().steps());
}

}  // namespace lockstep
