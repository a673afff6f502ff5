#include "coordinator/store/step_store.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include "common/spec/sketched_steps.h"
#include "common/status.h"

namespace lockstep {
namespace {

struct StoredStep {
  int64_t layout = 0;
  StepDigest digest;
};

// The rows after a run's progress are left from before it restarted, and count for nothing.
absl::StatusOr<std::optional<StoredStep>> ReadStep(SharedDatabase& database, std::string_view job,
                                                   int run, int step) {
  std::optional<StoredStep> stored;
  RETURN_IF_ERROR(
      database.Read("SELECT layout, digest FROM steps JOIN progress USING (job, run)"
                    " WHERE job = ? AND run = ? AND steps.step = ? AND steps.step <= progress.step",
                    {job, run, step}, [&](const Database::Row& row) {
                      stored = {row.Integer(0), StepDigest::FromBytes(row.Bytes(1))};
                      return absl::OkStatus();
                    }));
  return stored;
}

absl::StatusOr<v1::Observation> ReadSubjects(SharedDatabase& database, std::string_view job,
                                             int64_t layout) {
  ASSIGN_OR_RETURN(auto subjects,
                   database.ReadMessage<v1::Observation>(
                       "SELECT message FROM layouts WHERE job = ? AND id = ?", {job, layout}));
  if (subjects) return *std::move(subjects);
  return absl::DataLossError("the job database lacks the names of a step's tensors");
}

// Prepares the writes for one report's observations.
class StepIntake {
 public:
  StepIntake(SharedDatabase& database, const StepSpool& spool, const v1::Job& job, int run,
             RowWrites& writes)
      : database_(database), spool_(spool), job_(job), id_(job.id()), run_(run), writes_(writes) {}

  absl::Status Start() {
    RETURN_IF_ERROR(database_.Read("SELECT run, step FROM progress WHERE job = ?", {id_},
                                   [&](const Database::Row& row) {
                                     progress_[row.Integer(0)] = static_cast<int>(row.Integer(1));
                                     return absl::OkStatus();
                                   }));
    return database_.Read("SELECT run, in_batch, step FROM differences WHERE job = ?", {id_},
                          [&](const Database::Row& row) {
                            differences_[{row.Integer(0), row.Integer(1) != 0}] =
                                static_cast<int>(row.Integer(2));
                            return absl::OkStatus();
                          });
  }

  absl::Status Add(const v1::Observation& observation) {
    const int step = observation.step();
    RETURN_IF_ERROR(FollowLayout(observation));
    ASSIGN_OR_RETURN(const StepDigest digest, layout_->Digest(observation));
    bool is_kept = IsKeptWhole(job_, run_, step);
    int lead = 0;
    for (const int partner : partners_) {
      lead = std::max(lead, step - ProgressOf(partner));
      if (step > ProgressOf(partner)) continue;
      ASSIGN_OR_RETURN(const bool differs_first, Compare(step, digest, partner));
      is_kept = is_kept || differs_first;
      shows_difference = shows_difference || differs_first;
    }
    if (lead > 0 && !is_kept) spool_.Put(id_, run_, observation, lead);
    writes_.Add(0, [id = id_, run = run_, step, layout = layout_->id(), digest](Database& to) {
      RETURN_IF_ERROR(to.Execute("DELETE FROM observations WHERE job = ? AND run = ? AND step = ?",
                                 {id, run, step}));
      return to.Execute("REPLACE INTO steps VALUES (?, ?, ?, ?, ?)",
                        {id, run, step, layout, Blob{digest.ToBytes()}});
    });
    if (is_kept) Keep(run_, observation);
    return absl::OkStatus();
  }

  // The steps of other runs that need not be spooled any longer.
  std::vector<std::pair<int, int>> compared;
  bool shows_difference = false;

 private:
  int ProgressOf(int run) const { return progress_.contains(run) ? progress_.at(run) : -1; }

  absl::Status FollowLayout(const v1::Observation& observation) {
    if (!observation.subjects().empty()) {
      const int64_t before = layout_ ? layout_->id() : 0;
      if (layout_.emplace(observation).id() == before) return absl::OkStatus();
      const std::string bytes = layout_->subjects().SerializeAsString();
      writes_.Add(bytes.size(), [id = id_, layout = layout_->id(), bytes](Database& to) {
        return to.Execute("INSERT OR IGNORE INTO layouts VALUES (?, ?, ?)",
                          {id, layout, Blob{bytes}});
      });
    } else if (!layout_) {
      ASSIGN_OR_RETURN(const auto previous, ReadStep(database_, id_, run_, observation.step() - 1));
      if (!previous) return absl::DataLossError("an observation does not name its tensors");
      ASSIGN_OR_RETURN(const auto subjects, ReadSubjects(database_, id_, previous->layout));
      layout_.emplace(subjects);
    }
    return absl::OkStatus();
  }

  // Returns whether the two runs, or their batches, first differ in this step.
  absl::StatusOr<bool> Compare(int step, const StepDigest& ours, int partner) {
    ASSIGN_OR_RETURN(const auto theirs, ReadStep(database_, id_, partner, step));
    if (!theirs) return false;
    const int candidate = std::max(run_, partner);
    const bool in_any = Note(candidate, false, step, ours != theirs->digest);
    const bool in_batch =
        Note(candidate, true, step, ours.Of(v1::BATCH) != theirs->digest.Of(v1::BATCH));
    const auto has_passed = [&](int other) { return other == run_ || ProgressOf(other) >= step; };
    if (std::ranges::all_of(PartnersOf(job_, partner), has_passed))
      compared.emplace_back(partner, step);
    if (!in_any && !in_batch) return false;
    const std::optional<v1::Observation> spooled = spool_.Get(id_, partner, step);
    if (!spooled) return true;
    ASSIGN_OR_RETURN(const auto subjects, ReadSubjects(database_, id_, theirs->layout));
    // It may be left from before the partner restarted.
    if (StepLayout(subjects).Digest(*spooled).value_or(StepDigest()) == theirs->digest)
      Keep(partner, *spooled);
    return true;
  }

  // Updates a candidate's first difference, and returns whether that is now this step. A run that
  // restarts takes steps again, and a difference that a faulty device made then disappears.
  bool Note(int candidate, bool in_batch, int step, bool differs) {
    const auto known = differences_.find({candidate, in_batch});
    const int first = known == differences_.end() ? INT32_MAX : known->second;
    if (step > first || differs == (step == first)) return step == first;
    if (differs) {
      differences_[{candidate, in_batch}] = step;
    } else {
      differences_.erase(known);
    }
    writes_.Add(0, [=, id = id_](Database& to) {
      return differs
                 ? to.Execute("REPLACE INTO differences VALUES (?, ?, ?, ?)",
                              {id, candidate, int64_t{in_batch}, step})
                 : to.Execute("DELETE FROM differences WHERE job = ? AND run = ? AND in_batch = ?",
                              {id, candidate, int64_t{in_batch}});
    });
    return differs;
  }

  void Keep(int run, v1::Observation observation) {
    observation.clear_subjects();
    const std::string bytes = observation.SerializeAsString();
    writes_.Add(bytes.size(), [id = id_, run, step = observation.step(), bytes](Database& to) {
      return to.Execute("REPLACE INTO observations VALUES (?, ?, ?, ?)",
                        {id, run, step, Blob{bytes}});
    });
  }

  SharedDatabase& database_;
  const StepSpool& spool_;
  const v1::Job& job_;
  const std::string_view id_;
  const int run_;
  RowWrites& writes_;
  const std::vector<int> partners_ = PartnersOf(job_, run_);
  std::optional<StepLayout> layout_;
  std::map<int64_t, int> progress_;
  // The first differing step, by the candidate and by whether only the batches are compared.
  std::map<std::pair<int64_t, bool>, int> differences_;
};

}  // namespace

bool IsKeptWhole(const v1::Job& job, int run, int step) {
  const auto is_sketched = [&](int index) {
    const int steps = job.runs(index).spec().steps();
    return step <= kTwinSteps || (steps > 0 && IsSketched(step, steps));
  };
  // Runs of different lengths first differ in the step after the shorter one's last.
  const auto has_just_ended = [&](int other) { return step == job.runs(other).spec().steps() + 1; };
  return is_sketched(run) || !job.runs(run).probe().single_steps().empty() ||
         (!job.runs(run).has_probe() && is_sketched(0)) ||
         std::ranges::any_of(PartnersOf(job, run), has_just_ended);
}

std::vector<int> PartnersOf(const v1::Job& job, int run) {
  // A script's trace has no fingerprints.
  const auto is_compared = [&](int index) {
    return !job.runs(index).has_probe() && !job.runs(index).spec().has_recorded();
  };
  if (run > 0) return is_compared(run) ? std::vector{0} : std::vector<int>();
  std::vector<int> candidates;
  for (int index = 1; index < job.runs_size(); ++index) {
    if (is_compared(index)) candidates.push_back(index);
  }
  return candidates;
}

absl::StatusOr<StepStore::Prepared> StepStore::Prepare(const v1::Job& job, int run,
                                                       const v1::Report& report,
                                                       RowWrites& writes) {
  StepIntake intake(database_, spool_, job, run, writes);
  if (!report.observations().empty()) RETURN_IF_ERROR(intake.Start());
  for (const v1::Observation& observation : report.observations())
    RETURN_IF_ERROR(intake.Add(observation));
  const auto conclude = [this, &job, compared = std::move(intake.compared)] {
    for (const auto& [partner, step] : compared) spool_.Erase(job.id(), partner, step);
  };
  return Prepared{conclude, intake.shows_difference};
}

absl::StatusOr<std::optional<v1::Observation>> StepStore::Get(std::string_view job, int run,
                                                              int step) {
  ASSIGN_OR_RETURN(const auto stored, ReadStep(database_, job, run, step));
  if (!stored) return std::nullopt;
  ASSIGN_OR_RETURN(auto whole, database_.ReadMessage<v1::Observation>(
                                   "SELECT message FROM observations WHERE job = ? AND run = ?"
                                   " AND step = ?",
                                   {job, run, step}));
  if (!whole) return stored->digest.AsObservation(step);
  ASSIGN_OR_RETURN(v1::Observation names, ReadSubjects(database_, job, stored->layout));
  whole->mutable_subjects()->Swap(names.mutable_subjects());
  return whole;
}

absl::StatusOr<std::optional<int>> StepStore::FirstDifference(std::string_view job, int candidate,
                                                              bool in_batch) {
  std::optional<int> first;
  RETURN_IF_ERROR(database_.Read(
      "SELECT step FROM differences WHERE job = ?1 AND run = ?2 AND in_batch = ?3"
      " AND step <= (SELECT min(step) FROM progress WHERE job = ?1 AND run IN (0, ?2))",
      {job, candidate, int64_t{in_batch}}, [&](const Database::Row& row) {
        first = static_cast<int>(row.Integer(0));
        return absl::OkStatus();
      }));
  return first;
}

}  // namespace lockstep
