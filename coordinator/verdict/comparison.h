#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/store/active_job.h"
#include "coordinator/store/stores.h"
#include "coordinator/verdict/differences.h"

namespace lockstep {

// The index of the reference in `Job.runs`.
inline constexpr int kReferenceRun = 0;

// The comparison of one candidate with the reference. It offers the steps from which a verdict is
// built: reading a run, asking for a probe, and recording the result. Runs and probes are
// identified by their index in `Job.runs`.
//
// It keeps no state of its own. Whenever a verdict may have become certain, the candidate is judged
// again from the start, and finds the probes that it asked for before.
class Comparison {
 public:
  // `active` and `stores` must outlive this object.
  Comparison(ActiveJob& active, int candidate, Stores& stores)
      : active_(active), candidate_(candidate), stores_(stores) {}

  const ActiveJob& active() const { return active_; }
  ResultStore& results() const { return stores_.results(); }
  int candidate_index() const { return candidate_; }
  const v1::Run& run(int index) const { return active_.job.runs(index); }
  const v1::Run& reference() const { return run(kReferenceRun); }
  const v1::Run& candidate() const { return run(candidate_); }

  // Returns a reader of a run's observations.
  ObservationReader Read(int index) const;
  // Like Read, but if the candidate is a script, the gradients are clipped as its own are.
  ObservationReader ReadReference(int index) const;

  // Whether both runs have taken all of their steps.
  bool AreBothDone() const;
  // Whether neither run will take this step again, even after a failure.
  bool IsSettled(int step) const;

  // Finds where the candidate's bits first differ from the reference's, or with `in_batch` where
  // its batches do. It looks at the steps that both have taken so far. Once both are done, a step
  // that only one took counts as a difference.
  absl::StatusOr<std::optional<v1::Difference>> FirstDifference(bool in_batch) const;

  // These return the index of a probe, which they queue unless the job has it already.
  int Twin(int original);
  int Repeat(const std::string& name, int original, int step, const v1::Probe& probe);

  // Returns the index of a probe of the reference that takes each of the script's first steps from
  // the script's own weights, and queues it if need be. Its name is the script's and then
  // `purpose`.
  int RepeatScript(const char* purpose, v1::Probe::Kind kind, double nudge = 0);

  // Returns the newest checkpoint of either run before `step`, if there is one. If the runs first
  // differ in that step, it holds the state of both.
  absl::StatusOr<std::optional<v1::Probe::Start>> CheckpointBefore(int step) const;

  bool IsPending(int probe) const;
  // For a probe that is not pending.
  bool HasFailed(int probe) const { return run(probe).state() != v1::SUCCEEDED; }
  // Returns "NAME failed: CAUSE".
  std::string FailureOf(int probe) const;

  // Compares the reference's twin with the fp64 run `other`. A difference counts only once a nudged
  // twin has shown that rounding could not have grown to it. Returns nothing while that is pending.
  absl::StatusOr<std::optional<Agreement>> CompareInFp64(int other);

  // Records over which steps the candidate's twin agreed with the reference's.
  void SetTwin(const v1::Twin& twin) {
    *active_.job.mutable_runs(candidate_)->mutable_twin() = twin;
  }

  // Records the candidate's verdict, with an event.
  absl::Status GiveVerdict(v1::Verdict verdict, const std::string& reason,
                           const std::optional<v1::Difference>& first_difference);
  // Records the verdict EQUIVALENT. `fault` is the smallest relative error that it rules out, and
  // `where` says in which tensors and steps.
  absl::Status GiveEquivalent(const std::string& reason, double fault, std::string_view where,
                              const std::optional<v1::Difference>& first_difference);
  // Records the verdict INCONCLUSIVE for a candidate that has failed without showing a fault.
  absl::Status GiveVerdictOfFailure(const std::optional<v1::Difference>& first_difference);
  // For runs in which fp64 shows no fault. The verdict is EQUIVALENT, or INCONCLUSIVE if not even
  // one step could be judged. `why` is the start of the reason, and says why the bits differ, and
  // `note` is a sentence to add to it.
  absl::Status GiveVerdictOfAgreement(const std::string& why, const Agreement& agreement,
                                      const std::optional<v1::Difference>& first_difference,
                                      std::string_view note = "");

 private:
  ActiveJob& active_;
  const int candidate_;
  Stores& stores_;
};

// Tabulates the distances between a candidate and the reference, or between their twins.
absl::StatusOr<v1::Distances> DistancesOf(const v1::Job& job, int candidate, bool of_twins,
                                          Stores& stores);

}  // namespace lockstep
