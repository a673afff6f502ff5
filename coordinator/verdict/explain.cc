#include "coordinator/verdict/explain.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/spec/operator_text.h"
#include "common/spec/run_spec.h"
#include "coordinator/verdict/differences.h"

namespace lockstep {
namespace {

using Difference = v1::Difference;

constexpr char kMeanOfMeans[] =
    "a mean of means: each micro-batch's loss must be a sum, divided by the number of targets in "
    "the whole batch.";

std::string RankText(const v1::Run& run, int rank) {
  return absl::StrCat("rank ", rank,
                      rank < run.rank_workers_size() ? " on worker " + run.rank_workers(rank) : "");
}

// Says on which ranks the difference shows, if that is only some of the `among` that could show it.
void NameRanks(const std::set<int>& ranks, int among, std::string_view what,
               Difference& difference) {
  constexpr size_t kMostListed = 8;
  if (ranks.empty()) return;
  difference.set_rank(*ranks.begin());
  if (ranks.size() == 1 && among > 1) {
    AddExplanation(difference, absl::StrCat("Only ", what, " rank ", *ranks.begin(), " differs."),
                   Difference::ONE_SHARD);
  } else if (std::ssize(ranks) < among && ranks.size() <= kMostListed) {
    AddExplanation(difference, absl::StrCat("It shows on ranks ", absl::StrJoin(ranks, ", "), "."));
  }
}

// If this run's replay did not repeat its bits, says that a device is at fault and returns true.
bool ExplainByFaultyDevice(const ReplayedRun& side, bool is_candidate, Difference& difference) {
  const ObservationReader::Key key = {difference.phase(), difference.tensor()};
  if (HaveEqualBits(side.original, side.replay, key)) return false;
  const std::vector<uint64_t> before = side.original.RankFingerprints(key.first);
  const std::vector<uint64_t> after = side.replay.RankFingerprints(key.first);
  std::vector<int> ranks;
  for (size_t rank = 0; before.size() == after.size() && rank < before.size(); ++rank) {
    if (before[rank] != after[rank]) ranks.push_back(static_cast<int>(rank));
  }
  if (ranks.size() == 1 && is_candidate) difference.set_rank(ranks[0]);
  AddExplanation(
      difference,
      absl::StrCat(
          "It did not come back on replay, which points at a device of run ", side.run.name(),
          ranks.size() == 1 ? ": only the shard of " + RankText(side.run, ranks[0]) + " was off"
                            : "",
          ". `audit` finds such a device during training."),
      Difference::NOT_REPRODUCED);
  return true;
}

// Says where to look for a difference in this phase that no operator accounts for.
std::string_view AdviceWithoutOperator(v1::Phase phase) {
  switch (phase) {
    case v1::LOSS:
      return "The operators before the loss agree, so look at the loss and at how the "
             "micro-batches' losses are added.";
    case v1::GRADIENT:
      return "No operator differs, so look at how the gradients are summed and which tensors take "
             "them.";
    case v1::NORM:
      return "All gradients agree, so look at how their norm is taken.";
    case v1::BUFFER:
      return "All parameters agree, so look at how the buffer is written.";
    default:
      return "All gradients agree, so look at the optimizer's update: its rate, its decay and its "
             "state.";
  }
}

}  // namespace

void AddExplanation(Difference& difference, std::string_view sentence,
                    Difference::Pattern pattern) {
  absl::StrAppend(difference.mutable_explanation(), difference.explanation().empty() ? "" : " ",
                  sentence);
  if (!difference.pattern()) difference.set_pattern(pattern);
}

std::string RatioText(double ratio) {
  return absl::StrFormat(
      "Every gradient is %.4g times the reference's, which suggests a wrong divisor, such as the "
      "number of ranks or of micro-batches, or other clipping.",
      ratio);
}

void ExplainByObservations(const ObservationReader& reference, const ObservationReader& candidate,
                           Difference& difference) {
  if (reference.ended() || candidate.ended())
    return AddExplanation(difference, "Only one of the runs takes this step.");
  if (!reference.Has({difference.phase(), difference.tensor()}) ||
      !candidate.Has({difference.phase(), difference.tensor()}))
    AddExplanation(difference, difference.phase() == v1::LOSS
                                   ? "The loss is finite in only one of the runs."
                                   : "Only one of the runs has this tensor in this step.");
  if (difference.phase() == v1::INITIAL_STATE)
    AddExplanation(difference, "The runs start from different values.");
  if (difference.phase() == v1::BATCH) {
    AddExplanation(difference,
                   "The runs take different samples, so look at the seed, the data and its order.",
                   Difference::DIFFERENT_SAMPLES);
  }
  if (difference.phase() != v1::GRADIENT) return;
  if (const std::optional<double> ratio = ConstantRatio(reference, candidate, 1e-3))
    AddExplanation(difference, RatioText(*ratio), Difference::CONSTANT_RATIO);
}

void ExplainByReplay(const ReplayedRun& reference, const ReplayedRun& candidate,
                     ExpectedMatch match, Difference& difference) {
  const ObservationReader::Key key = {difference.phase(), difference.tensor()};
  const bool is_exact = match == ExpectedMatch::kBits;
  const bool came_back = is_exact
                             ? !HaveEqualBits(reference.replay, candidate.replay, key)
                             : Distance(reference.replay, candidate.replay, key) > kTwinTolerance;
  if (!came_back && (ExplainByFaultyDevice(candidate, true, difference) ||
                     ExplainByFaultyDevice(reference, false, difference)))
    return;
  difference.set_distance(Distance(reference.replay, candidate.replay, key));
  ExplainByObservations(reference.replay, candidate.replay, difference);

  const std::optional<DifferingOperator> differing =
      key.first == v1::LOSS || key.first == v1::GRADIENT
          ? FirstDifferingOperator(reference.traces, candidate.traces, match, key.first == v1::LOSS)
          : std::nullopt;
  if (differing) {
    *difference.mutable_operator_() = differing->op;
    AddExplanation(difference, absl::StrCat("The first operator that differs is ",
                                            OperatorText(differing->op), "."));
    return NameRanks(differing->ranks, RankCount(candidate.run.mesh()), "the result on",
                     difference);
  }
  const double loss = candidate.replay.Norm(key);
  const std::optional<double> means =
      key.first == v1::LOSS ? MeanOfMeans(candidate.traces) : std::nullopt;
  if (means &&
      std::abs(std::abs(*means) - loss) < 0.05 * std::abs(loss - reference.replay.Norm(key)))
    return AddExplanation(difference, absl::StrCat("The loss is ", kMeanOfMeans),
                          Difference::MEAN_OF_MEANS);
  AddExplanation(difference, AdviceWithoutOperator(key.first));
  const ShardComparison shards =
      CompareShards(reference.traces, candidate.traces,
                    is_exact ? 0 : kTwinTolerance * ScaleOf(reference.replay, key));
  NameRanks(shards.differing, shards.holders, "the shard of", difference);
}

void ExplainScript(const v1::Recording& recording, const ObservationReader& reference,
                   const ObservationReader& script, double lr_ratio, Difference& difference) {
  if (std::abs(lr_ratio - 1) > 1e-9)
    AddExplanation(
        difference,
        absl::StrFormat("The script's learning rate is %.6g times the job's.", lr_ratio));
  if (difference.phase() != v1::GRADIENT)
    return AddExplanation(difference, AdviceWithoutOperator(difference.phase()));
  const bool is_narrow =
      recording.precision() == v1::JobSpec::BF16 || recording.precision() == v1::JobSpec::FP16;
  if (const std::optional<double> ratio =
          ConstantRatio(reference, script, is_narrow ? 0.1 : 1e-3)) {
    return AddExplanation(difference,
                          RatioText(*ratio) + " A script's gradients are taken after clipping.",
                          Difference::CONSTANT_RATIO);
  }
  if (!script.Has({v1::GRADIENT, difference.tensor()}))
    return AddExplanation(difference, "The script has no such gradient.");
  const bool is_first_uneven =
      !recording.uneven_steps().empty() && recording.uneven_steps(0) == difference.step();
  if (is_first_uneven && difference.step() == 1)
    AddExplanation(
        difference,
        absl::StrCat("The micro-batches have different numbers of targets, so this may be ",
                     kMeanOfMeans));
  if (is_first_uneven && difference.step() > 1) {
    return AddExplanation(
        difference,
        absl::StrCat("This is the first step whose micro-batches have different numbers of "
                     "targets, which suggests ",
                     kMeanOfMeans),
        Difference::MEAN_OF_MEANS);
  }
  AddExplanation(difference, difference.step() == 1
                                 ? "Look at the loss, at which micro-batches reach the "
                                   "gradient and in what precision, and at clipping."
                                 : "Step 1 agreed, so look at what outlasts a step: the "
                                   "update, and gradients that are not cleared.");
}

}  // namespace lockstep
