#include "coordinator/verdict.h"

#include <algorithm>
#include <map>
#include <vector>

#include "common/job_plan.h"
#include "common/status.h"

namespace lockstep {
namespace {

using Key = std::pair<v1::Phase, std::string>;

// Reads one run's observations in order, carrying the subjects from step to step.
class Reader {
 public:
  explicit Reader(Observations source) : source_(source) {}

  absl::Status Read(int step) {
    ASSIGN_OR_RETURN(std::optional<v1::Observation> next, source_(step));
    current_ = std::move(next).value_or(v1::Observation());
    if (ended() || !current_.subjects().empty()) {
      keys_.clear();
      index_.clear();
      for (const auto& subject : current_.subjects()) {
        const Key& key = keys_.emplace_back(subject.phase(), subject.tensor());
        index_.emplace(key, keys_.size() - 1);
      }
    }
    if (std::ssize(keys_) != current_.fingerprints_size() ||
        std::ssize(keys_) != current_.norms_size()) {
      return absl::DataLossError(absl::StrCat("the observation of step ", step, " is damaged"));
    }
    return absl::OkStatus();
  }

  bool ended() const { return current_.fingerprints().empty(); }
  const std::vector<Key>& keys() const { return keys_; }
  bool Has(const Key& key) const { return index_.contains(key); }
  uint64_t Fingerprint(const Key& key) const { return current_.fingerprints(index_.at(key)); }
  double Norm(const Key& key) const { return current_.norms(index_.at(key)); }

 private:
  Observations source_;
  v1::Observation current_;
  std::vector<Key> keys_;
  std::map<Key, int> index_;
};

std::optional<v1::Difference> CompareStep(int step, const Reader& reference,
                                          const Reader& candidate) {
  const Key* first = nullptr;
  for (const Reader* side : {&reference, &candidate}) {
    for (const Key& key : side->keys()) {
      if (first != nullptr && key.first >= first->first) continue;
      if (!reference.Has(key) || !candidate.Has(key) ||
          reference.Fingerprint(key) != candidate.Fingerprint(key)) {
        first = &key;
      }
    }
  }
  if (first == nullptr) return std::nullopt;
  v1::Difference difference;
  difference.set_step(step);
  difference.set_phase(first->first);
  difference.set_tensor(first->second);
  if (reference.Has(*first) && candidate.Has(*first) && reference.Norm(*first) > 0) {
    difference.set_ratio(candidate.Norm(*first) / reference.Norm(*first));
  }
  return difference;
}

}  // namespace

absl::StatusOr<std::optional<v1::Difference>> FirstDifference(Observations reference,
                                                              Observations candidate) {
  Reader ours(reference);
  Reader theirs(candidate);
  for (int step = 0;; ++step) {
    RETURN_IF_ERROR(ours.Read(step));
    RETURN_IF_ERROR(theirs.Read(step));
    if (ours.ended() && theirs.ended()) return std::nullopt;
    if (auto difference = CompareStep(step, ours, theirs)) return difference;
  }
}

v1::Verdict JudgeDifference(const v1::JobSpec& reference, const v1::JobSpec& candidate) {
  return RoundingDifferences(reference, candidate).empty() ? v1::DIVERGED : v1::INCONCLUSIVE;
}

}  // namespace lockstep
