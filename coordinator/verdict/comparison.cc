#include "coordinator/verdict/comparison.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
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

bool Comparison::AreBothDone() const {
  return reference().state() == v1::SUCCEEDED && candidate().state() == v1::SUCCEEDED;
}

bool Comparison::IsSettled(int step) const {
  const auto is_past = [&](const v1::Run& one) {
    return IsFinal(one.state()) || one.checkpoint_step() >= std::max(step, 1);
  };
  return is_past(reference()) && is_past(candidate());
}

absl::StatusOr<std::optional<v1::Difference>> Comparison::FirstDifference(bool in_batch) const {
  ASSIGN_OR_RETURN(const std::optional<int> step,
                   stores_.steps().FirstDifference(active_.job.id(), candidate_, in_batch));
  // A run also observes the step in which it overflows, but the reference must have finished it.
  if (!AreBothDone() && (!step || *step > reference().step())) return std::nullopt;
  const int shorter = std::min(reference().spec().steps(), candidate().spec().steps());
  return DifferenceInStep(step.value_or(shorter + 1), Read(kReferenceRun), Read(candidate_),
                          in_batch ? std::optional(v1::BATCH) : std::nullopt);
}

int Comparison::Twin(int original) {
  return FindOrQueueProbe(active_, TwinName(run(original)), original, kTwinSteps,
                          ProbeOfKind(v1::Probe::TWIN));
}

int Comparison::Repeat(const std::string& name, int original, int step, const v1::Probe& probe) {
  return FindOrQueueProbe(active_, name, original, step, probe);
}

int Comparison::RepeatScript(const char* purpose, v1::Probe::Kind kind, double nudge) {
  const int steps = candidate().recording().steps_with_weights();
  v1::Probe probe = ProbeOfKind(kind);
  probe.set_nudge(nudge);
  for (int step = 1; step <= steps; ++step) probe.add_single_steps(step);
  const int index = Repeat(candidate().name() + purpose, kReferenceRun, steps, probe);
  active_.job.mutable_runs(index)->mutable_spec()->set_recorded(candidate().spec().recorded());
  return index;
}

absl::StatusOr<std::optional<v1::Probe::Start>> Comparison::CheckpointBefore(int step) const {
  v1::Probe::Start start;
  for (const int index : {candidate_, kReferenceRun}) {
    ASSIGN_OR_RETURN(const int saved,
                     stores_.checkpoints().NewestStep(active_.job.id(), index, step));
    if (saved <= start.step()) continue;
    start.set_run(index);
    start.set_step(saved);
  }
  return start.step() > 0 ? std::optional(start) : std::nullopt;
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
  SetTwin(agreement.twin);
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

absl::Status Comparison::GiveEquivalent(const std::string& reason, double fault,
                                        std::string_view where,
                                        const std::optional<v1::Difference>& first_difference) {
  active_.job.mutable_runs(candidate_)->set_smallest_visible_fault(fault);
  return GiveVerdict(
      v1::EQUIVALENT,
      absl::StrFormat("%s The smallest fault that could have shown is a relative error of %.1e %s.",
                      reason, fault, where),
      first_difference);
}

absl::Status Comparison::GiveVerdictOfFailure(
    const std::optional<v1::Difference>& first_difference) {
  return GiveVerdict(
      v1::INCONCLUSIVE,
      absl::StrCat("No fault was found before it failed: ", candidate().interruption(), "."),
      first_difference);
}

absl::Status Comparison::GiveVerdictOfAgreement(
    const std::string& why, const Agreement& agreement,
    const std::optional<v1::Difference>& first_difference, std::string_view note) {
  const v1::Twin& twin = agreement.twin;
  SetTwin(twin);
  if (twin.steps() == 0 && twin.single_steps().empty()) {
    return GiveVerdict(
        v1::INCONCLUSIVE,
        absl::StrCat(why,
                     ", and the model amplifies even fp64's rounding within one step. "
                     "Try a larger batch, or trained weights.",
                     note),
        first_difference);
  }
  const std::string singles =
      absl::StrCat(twin.single_steps_size() == 1 ? "in step " : "in steps ",
                   absl::StrJoin(twin.single_steps(), ", "),
                   ", each taken alone from the reference's last checkpoint");
  std::string reason =
      absl::StrFormat("%s, and in fp64 they agree within %.1e ", why, twin.worst_distance());
  if (twin.steps() == 0) {
    absl::StrAppend(&reason, singles,
                    ". From its initial weights, training amplifies even that rounding.");
  } else {
    absl::StrAppend(
        &reason, "over steps 1 to ", twin.steps(),
        agreement.is_chaotic ? ", after which training amplifies even that rounding." : ".",
        twin.single_steps().empty() ? "" : " They also agree " + singles + ".");
  }
  return GiveEquivalent(absl::StrCat(reason, note), agreement.tolerance,
                        "in any tensor of those steps", first_difference);
}

absl::StatusOr<v1::Distances> DistancesOf(const v1::Job& job, int candidate, bool of_twins,
                                          Stores& stores) {
  if (candidate == kReferenceRun || job.runs(candidate).has_probe())
    return BadInput("run ", job.runs(candidate).name(), " is not a candidate of a comparison");
  const bool is_script = job.runs(candidate).spec().has_recorded();
  absl::StatusOr<int> ours = kReferenceRun;
  absl::StatusOr<int> theirs = candidate;
  const bool has_own_twin = job.runs(candidate).recording().steps_with_weights() > 0;
  if (of_twins) ours = FindRun(job, TwinName(job.runs(has_own_twin ? candidate : kReferenceRun)));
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
