#include "coordinator/verdict/observation_reader.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/status.h"
#include "coordinator/store/step_digest.h"

namespace lockstep {

absl::Status ObservationReader::Seek(int step) {
  ASSIGN_OR_RETURN(std::optional<v1::Observation> next, source_(step));
  return Show(std::move(next).value_or(v1::Observation()));
}

absl::Status ObservationReader::ReduceToDigest() {
  if (is_digest()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const StepDigest digest, StepLayout(current_).Digest(current_));
  return Show(digest.AsObservation(current_.step()));
}

absl::Status ObservationReader::Show(v1::Observation observation) {
  current_ = std::move(observation);
  keys_.clear();
  index_.clear();
  for (const auto& subject : current_.subjects()) {
    const Key& key = keys_.emplace_back(subject.phase(), subject.tensor());
    index_.emplace(key, keys_.size() - 1);
  }
  const auto count = std::ssize(keys_);
  if (count != current_.fingerprints_size() || count != current_.norms_size() ||
      (count != current_.sketches_size() && !current_.sketches().empty())) {
    return absl::DataLossError(
        absl::StrCat("the observation of step ", current_.step(), " is damaged"));
  }
  phase_norms_.clear();
  for (int i = 0; i < count; ++i)
    phase_norms_[keys_[i].first] += current_.norms(i) * current_.norms(i);
  for (auto& [phase, norm] : phase_norms_) norm = std::sqrt(norm);
  clip_factor_ = clip_norm_ > 0 ? std::min(1.0, clip_norm_ / (Norm(v1::NORM) + 1e-6)) : 1;
  return absl::OkStatus();
}

double ObservationReader::Norm(const Key& key) const {
  return Has(key) ? FactorOf(key.first) * current_.norms(index_.at(key)) : 0;
}

double ObservationReader::Norm(v1::Phase phase) const {
  return Has(phase) ? FactorOf(phase) * phase_norms_.at(phase) : 0;
}

std::vector<double> ObservationReader::Sketch(const Key& key) const {
  std::vector<double> sums;
  if (!Has(key) || current_.sketches().empty()) return sums;
  for (const double sum : current_.sketches(index_.at(key)).sums())
    sums.push_back(FactorOf(key.first) * sum);
  return sums;
}

std::vector<uint64_t> ObservationReader::RankFingerprints(v1::Phase phase) const {
  for (const auto& entry : current_.by_rank()) {
    if (entry.phase() == phase) return {entry.fingerprints().begin(), entry.fingerprints().end()};
  }
  return {};
}

std::vector<ObservationReader::Key> KeysOf(const ObservationReader& reference,
                                           const ObservationReader& candidate) {
  std::vector<ObservationReader::Key> keys = reference.keys();
  std::ranges::copy_if(candidate.keys(), std::back_inserter(keys),
                       [&](const ObservationReader::Key& key) { return !reference.Has(key); });
  std::ranges::stable_sort(keys, {}, &ObservationReader::Key::first);
  return keys;
}

bool HaveEqualBits(const ObservationReader& one, const ObservationReader& other,
                   const ObservationReader::Key& key) {
  return one.Has(key) && other.Has(key) && one.Fingerprint(key) == other.Fingerprint(key);
}

double ScaleOf(const ObservationReader& reference, const ObservationReader::Key& key) {
  return reference.Norm(key) + 1e-3 * reference.Norm(key.first);
}

double Distance(const ObservationReader& reference, const ObservationReader& candidate,
                const ObservationReader::Key& key) {
  if (HaveEqualBits(reference, candidate, key) && reference.Fingerprint(key) != 0) return 0;
  const std::vector<double> ours = reference.Sketch(key);
  const std::vector<double> theirs = candidate.Sketch(key);
  double squares = 0;
  for (size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i)
    squares += (theirs[i] - ours[i]) * (theirs[i] - ours[i]);
  const double apart = std::abs(candidate.Norm(key) - reference.Norm(key));
  if (!std::isfinite(squares + apart)) return std::numeric_limits<double>::infinity();
  return squares + apart == 0 ? 0 : std::max(std::sqrt(squares), apart) / ScaleOf(reference, key);
}

}  // namespace lockstep
