#include "coordinator/verdict/verdicts.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/spec/job_plan.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/spec/sketched_steps.h"
#include "common/status.h"
#include "coordinator/verdict/differences.h"
#include "coordinator/verdict/explain.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

using Difference = v1::Difference;
using google::protobuf::util::MessageDifferencer;

// No run of the user's has a slash in its name.
std::string TwinName(const v1::Run& run) { return run.name() + "/twin"; }

// A script's gradients were taken after clipping, so ours are read alike against it.
Observed Observe(const v1::Job& job, int run, JobStore& store, bool against_script = false) {
  return Observed(
      [&store, id = job.id(), run](int step) { return store.GetObservation(id, run, step); },
      against_script ? job.runs(run).spec().optimizer().clip_norm() : 0);
}

// One candidate's, made anew whenever a run ends. Each method returns as soon as it must wait for a
// probe.
class Inquiry {
 public:
  Inquiry(ActiveJob& active, int index, JobStore& store)
      : active_(active), job_(active.job), index_(index), store_(store) {}

  absl::Status Advance() {
    if (candidate().spec().has_recorded()) return JudgeRecording();
    ASSIGN_OR_RETURN(const std::optional<Difference> bits, FirstDifference(Read(0), Read(index_)));
    if (!bits) {
      if (candidate().fingerprint() == job_.runs(0).fingerprint())
        return Give(v1::IDENTICAL, "Every tensor has the reference's bits at every step.", {});
      return absl::DataLossError("the final states differ, but no observation does");
    }
    std::vector<std::string> rounding =
        RoundingDifferences(job_.runs(0).spec(), candidate().spec());
    if (active_.record.mixes_numerics()) rounding.emplace_back("numerics");
    if (rounding.empty())
      return Localise(0, index_, Likeness::kBits,
                      "The runs do the same arithmetic, so their bits must be equal.", *bits);
    const std::string why =
        absl::StrCat("The runs round differently (", absl::StrJoin(rounding, ", "), ")");
    if (job_.spec().compare().require() == v1::Compare::IDENTICAL)
      return Give(v1::DIVERGED, why + ", and compare.require allows only equal bits.", bits);
    return JudgeByTwins(why, *bits);
  }

 private:
  v1::Run& candidate() { return *job_.mutable_runs(index_); }
  Observed Read(int run, bool against_script = false) {
    return Observe(job_, run, store_, against_script);
  }

  absl::Status Give(v1::Verdict verdict, const std::string& reason,
                    const std::optional<Difference>& difference) {
    v1::Run& run = candidate();
    run.set_verdict(verdict);
    run.set_verdict_reason(reason);
    if (difference) *run.mutable_first_difference() = *difference;
    active_.Note(v1::Event::VERDICT_GIVEN, absl::StrCat(v1::Verdict_Name(verdict), ". ", reason),
                 &run);
    if (verdict == v1::IDENTICAL) return absl::OkStatus();
    ASSIGN_OR_RETURN(const v1::Distances table,
                     DistancesOf(job_, index_, /*of_twins=*/false, store_));
    for (const v1::Distances::Row& row : table.rows()) {
      if (!table.are_lower_bounds())
        run.set_drift(std::max<double>(run.drift(), std::ranges::max(row.distances())));
    }
    return absl::OkStatus();
  }

  // The index of the probe that takes a run again up to step `steps`, which is queued if it is new.
  int Probe(const std::string& name, int of, int steps, const v1::Probe& probe) {
    if (const absl::StatusOr<int> known = FindRun(job_, name); known.ok()) return *known;
    v1::Run& run = *job_.add_runs();
    const v1::Run& original = job_.runs(of);
    run.set_name(name);
    run.set_state(v1::QUEUED);
    run.set_step(0);
    run.set_attempts(0);
    *run.mutable_probe() = probe;
    v1::JobSpec& spec = *run.mutable_spec() = original.spec();
    v1::Optimizer::Schedule& schedule = *spec.mutable_optimizer()->mutable_schedule();
    if (!schedule.has_total_steps()) schedule.set_total_steps(spec.steps());
    spec.set_steps(std::min(steps, spec.steps()));
    // On another mesh, a fault of this one would not show.
    *spec.mutable_min_mesh() = *spec.mutable_mesh() = original.mesh();
    spec.clear_validation();
    spec.clear_audit();
    spec.clear_profile();
    spec.clear_cuda_graphs();
    if (probe.kind() != v1::Probe::REPLAY) spec.set_precision(v1::JobSpec::FP64);
    active_.is_dirty = true;
    return job_.runs_size() - 1;
  }

  int Twin(int of) {
    v1::Probe probe;
    probe.set_kind(v1::Probe::TWIN);
    return Probe(TwinName(job_.runs(of)), of, kTwinSteps, probe);
  }

  bool Awaits(int probe) const { return !IsFinal(job_.runs(probe).state()); }
  bool Failed(int probe) const { return job_.runs(probe).state() != v1::SUCCEEDED; }
  std::string FailureOf(int probe) const {
    return absl::StrCat(job_.runs(probe).name(), " failed: ", job_.runs(probe).interruption());
  }

  // Compares the reference's twin with run number `other`. A difference stands only once a nudged
  // twin has shown that rounding could not have grown to it, and until then this gives nothing.
  absl::StatusOr<std::optional<Agreement>> Agree(int other, bool is_script) {
    const int twin = Twin(0);
    ASSIGN_OR_RETURN(Agreement agreement,
                     CompareTwins(Read(twin, is_script), Read(other), is_script));
    if (agreement.difference && agreement.difference->phase() >= v1::LOSS) {
      v1::Probe probe;
      probe.set_kind(v1::Probe::NUDGED_TWIN);
      const int nudged = Probe(job_.runs(0).name() + "/nudged twin", 0, kTwinSteps, probe);
      if (Awaits(nudged)) return std::nullopt;
      if (!Failed(nudged)) {
        ASSIGN_OR_RETURN(agreement, CompareTwins(Read(twin, is_script), Read(other), is_script,
                                                 Read(nudged, is_script)));
      }
    }
    *candidate().mutable_twin() = agreement.twin;
    return agreement;
  }

  std::vector<std::string> Construction() {
    std::vector<std::string> fields = TaskDifferences(job_.runs(0).spec(), candidate().spec());
    if (job_.runs(0).spec().cut().data() != candidate().spec().cut().data() &&
        !candidate().cut_dependence().empty())
      fields.push_back("cut.data, as " + candidate().cut_dependence());
    return fields;
  }

  // For runs whose twins show no fault.
  absl::Status Acquit(const std::string& why, const Agreement& agreement,
                      const std::optional<Difference>& first) {
    if (agreement.twin.steps() == 0) {
      return Give(v1::INCONCLUSIVE,
                  why +
                      ", and the model amplifies even fp64's rounding within one step. "
                      "Try a larger batch, or trained weights.",
                  first);
    }
    return Give(
        v1::EQUIVALENT,
        absl::StrFormat(
            "%s, and in fp64 they agree within %.1e over steps 1 to %d%s.", why,
            agreement.twin.worst_distance(), agreement.twin.steps(),
            agreement.is_chaotic ? ", after which training amplifies even that rounding" : ""),
        first);
  }

  absl::Status JudgeByTwins(const std::string& why, const Difference& bits) {
    const v1::JobSpec& ours = job_.runs(0).spec();
    const v1::JobSpec& theirs = candidate().spec();
    const bool has_one_cut = MessageDifferencer::Equals(ours.cut(), theirs.cut());
    const int one = Twin(0);
    const int other = Twin(index_);
    if (Awaits(one) || Awaits(other)) return absl::OkStatus();
    if (Failed(one) || Failed(other)) {
      return Give(
          v1::INCONCLUSIVE,
          absl::StrCat(
              why, ", and ", FailureOf(Failed(one) ? one : other),
              ". Give both runs one cut, precision and reduction, or a model that runs in fp64."),
          bits);
    }
    ASSIGN_OR_RETURN(const std::optional<Agreement> found, Agree(other, /*is_script=*/false));
    if (!found) return absl::OkStatus();
    const Agreement& agreement = *found;
    if (agreement.difference) {
      return Localise(one, other, has_one_cut ? Likeness::kTiles : Likeness::kWhole,
                      why + ", but they differ in fp64 too, where rounding does not show.",
                      *agreement.difference);
    }
    // What a twin does not reach can still show that the runs do not take the same samples.
    const bool reads_alike =
        (ours.precision() == v1::JobSpec::FP64) == (theirs.precision() == v1::JobSpec::FP64);
    std::optional<Difference> samples;
    if (reads_alike || ours.steps() != theirs.steps()) {
      ASSIGN_OR_RETURN(samples, FirstDifference(Read(0), Read(index_), v1::BATCH));
    }
    if (samples)
      return Localise(0, index_, Likeness::kBits, why + ", but that is not all.", *samples);
    return Acquit(why, agreement, bits);
  }

  // For a difference between the runs number `ours` and `theirs`, which may be twins.
  absl::Status Localise(int ours, int theirs, Likeness likeness, const std::string& reason,
                        Difference difference) {
    const int step = difference.step();
    Observed reference = Read(ours);
    Observed other = Read(theirs);
    RETURN_IF_ERROR(reference.Seek(step));
    RETURN_IF_ERROR(other.Seek(step));
    const auto conclude = [&] {
      if (const std::vector<std::string> fields = Construction(); !fields.empty()) {
        Say(difference,
            absl::StrCat("The runs differ by construction (", absl::StrJoin(fields, ", "), ")."),
            Difference::BY_CONSTRUCTION);
      }
      return Give(v1::DIVERGED, reason, difference);
    };
    if (difference.phase() < v1::LOSS || reference.ended() || other.ended()) {
      ExplainAtSight(reference, other, difference);
      return conclude();
    }

    v1::Probe probe;
    probe.set_kind(v1::Probe::REPLAY);
    probe.set_phase(difference.phase());
    probe.set_tensor(difference.tensor());
    // The reference measures the pieces that the candidate's ranks hold, so it goes second.
    const int first = Probe(candidate().name() + "/replay", theirs, step, probe);
    if (Awaits(first)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<v1::Trace> their_traces, store_.Traces(job_.id(), first));
    for (const v1::Checkpoint::Piece& piece : PiecesOf(their_traces)) *probe.add_pieces() = piece;
    const int second =
        Failed(first) ? first
                      : Probe(candidate().name() + "/replay of the reference", ours, step, probe);
    if (Awaits(second)) return absl::OkStatus();
    if (Failed(second)) {
      ExplainAtSight(reference, other, difference);
      Say(difference, absl::StrCat("No operator can be named, as ", FailureOf(second), "."));
      return conclude();
    }
    ASSIGN_OR_RETURN(const std::vector<v1::Trace> our_traces, store_.Traces(job_.id(), second));
    Observed their_replay = Read(first);
    Observed our_replay = Read(second);
    RETURN_IF_ERROR(their_replay.Seek(step));
    RETURN_IF_ERROR(our_replay.Seek(step));
    ExplainByReplay({job_.runs(ours), reference, our_replay, our_traces},
                    {job_.runs(theirs), other, their_replay, their_traces}, likeness, difference);
    return conclude();
  }

  absl::Status JudgeRecording() {
    const v1::Recording recording = candidate().recording();
    if (recording.has_replicas_differ()) {
      Difference difference = recording.replicas_differ();
      Say(difference,
          absl::StrCat("Rank ", difference.rank(), " holds another value than rank 0, so look at ",
                       difference.phase() == v1::INITIAL_STATE
                           ? "how the ranks get their first weights."
                       : difference.phase() == v1::GRADIENT
                           ? "whether the gradients are reduced, and clipped by one norm."
                           : "what changes it on one rank alone."),
          Difference::ONE_SHARD);
      return Give(v1::DIVERGED, "The script's ranks do not hold the same model.", difference);
    }
    const int twin = Twin(0);
    if (Awaits(twin)) return absl::OkStatus();
    // Where the numbers first leave the reference's is all that a verdict short of DIVERGED can
    // show.
    ASSIGN_OR_RETURN(const Agreement rough,
                     CompareTwins(Read(0, true), Read(index_), /*is_recorded=*/true));
    if (Failed(twin))
      return Give(v1::INCONCLUSIVE, FailureOf(twin) + ". Give a model that runs in fp64.",
                  rough.difference);
    if (!recording.randomness().empty())
      return JudgeRandomRecording(recording, twin, rough.difference);
    if (recording.precision() != v1::JobSpec::FP64)
      return JudgeNarrowRecording(recording, twin, rough.difference);

    ASSIGN_OR_RETURN(const std::optional<Agreement> found, Agree(index_, /*is_script=*/true));
    if (!found) return absl::OkStatus();
    const Agreement& agreement = *found;
    if (agreement.difference)
      return Convict(recording, twin,
                     "The script differs from the reference in fp64, where rounding does not show.",
                     *agreement.difference);
    std::optional<Difference> first = rough.difference;
    if (!first) {
      ASSIGN_OR_RETURN(first, FirstDifference(Read(twin, true), Read(index_), v1::GRADIENT));
    }
    return Acquit("The script and the reference round differently", agreement, first);
  }

  absl::Status JudgeNarrowRecording(const v1::Recording& recording, int twin,
                                    const std::optional<Difference>& first) {
    const v1::JobSpec::Precision own = job_.runs(0).spec().precision();
    const std::string precision = PrecisionText(recording.precision());
    const bool is_fp32 = recording.precision() == v1::JobSpec::FP32;
    const std::string advice =
        "For a verdict, record it with the model and its float inputs in fp64.";
    Observed reference = Read(twin, true);
    Observed script = Read(index_);
    RETURN_IF_ERROR(reference.Seek(1));
    RETURN_IF_ERROR(script.Seek(1));
    if (const std::optional<Difference> plain = PlainDifference(reference, script))
      return Convict(recording, twin, "The script is off in a way that rounding does not explain.",
                     *plain);
    if (own != recording.precision()) {
      return Give(
          v1::INCONCLUSIVE,
          absl::StrCat("The script computes in ", precision, " and the job in ", PrecisionText(own),
                       "; with `precision: ", precision, "`, more faults would be named. ", advice),
          first);
    }
    ASSIGN_OR_RETURN(
        const std::optional<Difference> gross,
        FirstGrossDifference(Read(twin, true), Read(0, true), Read(index_), is_fp32 ? 0.05 : 0.4));
    if (gross)
      return Convict(
          recording, twin,
          absl::StrCat("The script is further off than rounding in ", precision, " explains."),
          *gross);
    return Give(v1::INCONCLUSIVE,
                absl::StrCat("The script shows no gross fault, but in ", precision,
                             " rounding can hide a small one. ", advice),
                first);
  }

  absl::Status JudgeRandomRecording(const v1::Recording& recording, int twin,
                                    const std::optional<Difference>& first) {
    Observed reference = Read(twin, true);
    Observed script = Read(index_);
    RETURN_IF_ERROR(reference.Seek(1));
    RETURN_IF_ERROR(script.Seek(1));
    const std::optional<double> ratio = ConstantRatio(reference, script, 0.25);
    Difference difference = first.value_or(Difference());
    if (ratio) Say(difference, RatioText(*ratio), Difference::CONSTANT_RATIO);
    return Give(
        v1::INCONCLUSIVE,
        absl::StrCat("As ", recording.randomness(),
                     " draws random numbers, the two cannot agree. "
                     "For a verdict, set dropout to 0 in the script and in the job's model."),
        difference);
  }

  absl::Status Convict(const v1::Recording& recording, int twin, const std::string& reason,
                       Difference difference) {
    Observed reference = Read(twin, true);
    Observed script = Read(index_);
    RETURN_IF_ERROR(reference.Seek(difference.step()));
    RETURN_IF_ERROR(script.Seek(difference.step()));
    ASSIGN_OR_RETURN(const auto ours, store_.ListMetrics(job_.id(), 0, difference.step() - 1, 1));
    ASSIGN_OR_RETURN(const auto theirs,
                     store_.ListMetrics(job_.id(), index_, difference.step() - 1, 1));
    const bool has_rates = difference.step() > 0 && !ours.items.empty() && !theirs.items.empty();
    ExplainRecording(recording, reference, script,
                     has_rates ? theirs.items[0].lr() / ours.items[0].lr() : 1, difference);
    return Give(v1::DIVERGED, reason, difference);
  }

  ActiveJob& active_;
  v1::Job& job_;
  const int index_;
  JobStore& store_;
};

}  // namespace

absl::Status Inquire(ActiveJob& active, JobStore& store) {
  const v1::Job& job = active.job;
  if (job.runs(0).state() != v1::SUCCEEDED || active.stopping()) return absl::OkStatus();
  for (int index = 1; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    // To look again while a probe of its own is under way would only repeat the reading.
    const auto is_awaited = [&](const v1::Run& probe) {
      return !IsFinal(probe.state()) && probe.name().starts_with(run.name() + "/");
    };
    if (run.has_probe() || run.state() != v1::SUCCEEDED || run.verdict() ||
        std::ranges::any_of(job.runs(), is_awaited))
      continue;
    RETURN_IF_ERROR(Inquiry(active, index, store).Advance());
  }
  return absl::OkStatus();
}

void ForgetVerdicts(v1::Job& job) {
  while (job.runs().rbegin()->has_probe()) job.mutable_runs()->RemoveLast();
  job.clear_verdict();
  for (v1::Run& run : *job.mutable_runs()) {
    run.clear_verdict();
    run.clear_verdict_reason();
    run.clear_first_difference();
    run.clear_twin();
    run.clear_drift();
  }
}

v1::Job Published(v1::Job job) {
  auto& runs = *job.mutable_runs();
  const auto first = std::ranges::find_if(runs, &v1::Run::has_probe);
  job.mutable_probes()->Add(first, runs.end());
  runs.erase(first, runs.end());
  return job;
}

absl::StatusOr<v1::Distances> DistancesOf(const v1::Job& job, int candidate, bool of_twins,
                                          JobStore& store) {
  if (candidate == 0 || job.runs(candidate).has_probe())
    return BadInput("run ", job.runs(candidate).name(), " is no candidate of a comparison");
  const bool is_script = job.runs(candidate).spec().has_recorded();
  absl::StatusOr<int> ours = 0;
  absl::StatusOr<int> theirs = candidate;
  if (of_twins) ours = FindRun(job, TwinName(job.runs(0)));
  if (of_twins && !is_script) theirs = FindRun(job, TwinName(job.runs(candidate)));
  if (!ours.ok() || !theirs.ok()) return absl::FailedPreconditionError("the runs have no twins");
  return MeasureDistances(Observe(job, *ours, store, is_script), Observe(job, *theirs, store),
                          job.runs(*ours).spec().steps());
}

}  // namespace lockstep
