#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "coordinator/store/row_writes.h"
#include "coordinator/store/shared_database.h"
#include "coordinator/store/step_digest.h"
#include "coordinator/store/step_spool.h"

namespace lockstep {

// Stores the observations of a comparison's runs, and compares each candidate's with the
// reference's as they arrive. Thread-safe, but observations of one job must be added by one thread
// at a time.
//
// Every step leaves its StepDigest. The whole observation is kept only of the steps at which
// sketches are taken, and of those at which a candidate, or its batch, first differs.
class StepStore {
 public:
  // `database` must outlive the store.
  StepStore(SharedDatabase& database, Path spool_folder)
      : database_(database), spool_(std::move(spool_folder)) {}

  struct Prepared {
    // Call it once the writes are made.
    std::function<void()> conclude;
    // Whether a candidate, or its batch, first differs in one of the report's steps.
    bool shows_difference = false;
  };

  // Adds to `writes` what stores a report's observations, which follow the run's earlier ones.
  // `job` must outlive the writes and the result.
  absl::StatusOr<Prepared> Prepare(const v1::Job& job, int run, const v1::Report& report,
                                   RowWrites& writes);

  // Returns the step's observation with its subjects, or its digest as an observation if only that
  // was kept. Returns nothing if the run has not taken the step.
  absl::StatusOr<std::optional<v1::Observation>> Get(std::string_view job, int run, int step);

  // Returns the first step that a candidate and the reference have both taken, and in which they
  // differ: in any phase, or with `in_batch` in their batches.
  absl::StatusOr<std::optional<int>> FirstDifference(std::string_view job, int candidate,
                                                     bool in_batch);

  const StepSpool& spool() const { return spool_; }

 private:
  SharedDatabase& database_;
  const StepSpool spool_;
};

// Whether a run's whole observation of this step is kept even if it agrees with the others'.
bool IsKeptWhole(const v1::Job& job, int run, int step);

// The runs with which this one is compared step by step.
std::vector<int> PartnersOf(const v1::Job& job, int run);

}  // namespace lockstep
