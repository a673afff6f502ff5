// Reads a run's observations, and measures how far two runs lie apart. Pure functions.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Gives a run's observation of a step, or nothing past its last.
using Observations = std::function<absl::StatusOr<std::optional<v1::Observation>>(int step)>;

// One step of a run.
class Observed {
 public:
  using Key = std::pair<v1::Phase, std::string>;

  // With `clip_norm` above 0, gradients read as they are after clipping to it.
  explicit Observed(Observations source, double clip_norm = 0)
      : source_(std::move(source)), clip_norm_(clip_norm) {}

  // Moves on to `step`, which is not before the current one.
  absl::Status Seek(int step);

  bool ended() const { return current_.fingerprints().empty(); }
  // In the order of comparison.
  const std::vector<Key>& keys() const { return keys_; }
  bool Has(const Key& key) const { return index_.contains(key); }
  bool Has(v1::Phase phase) const { return phase_norms_.contains(phase); }
  uint64_t Fingerprint(const Key& key) const { return current_.fingerprints(index_.at(key)); }
  // These are 0 or empty for what the step lacks.
  double Norm(const Key& key) const;
  double Norm(v1::Phase phase) const;
  std::vector<double> Sketch(const Key& key) const;
  std::vector<uint64_t> RankFingerprints(v1::Phase phase) const;

 private:
  absl::Status ReadNext();
  double FactorOf(v1::Phase phase) const { return phase == v1::GRADIENT ? clip_factor_ : 1; }

  Observations source_;
  double clip_norm_;
  int step_ = -1;
  v1::Observation current_;
  std::vector<Key> keys_;
  std::map<Key, int> index_;
  std::map<v1::Phase, double> phase_norms_;
  double clip_factor_ = 1;
};

// The subjects of both by phase, and within it those of `reference` first.
std::vector<Observed::Key> KeysOf(const Observed& reference, const Observed& candidate);

bool HaveEqualBits(const Observed& one, const Observed& other, const Observed::Key& key);

// What a distance is relative to: the tensor's norm, and a thousandth of its phase's, as a tensor
// that should be 0 holds only rounding.
double ScaleOf(const Observed& reference, const Observed::Key& key);

// ‖candidate − reference‖ relative to that; a missing tensor counts as zeros, and one that is not
// finite as infinitely far. Without sketches it is the difference of the norms, which is no larger.
double Distance(const Observed& reference, const Observed& candidate, const Observed::Key& key);

}  // namespace lockstep
