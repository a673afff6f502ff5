// Reads the observations of a run, and measures how far apart the tensors of two runs are.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Returns a run's observation of a step, as StepStore::Get does.
using ObservationSource = std::function<absl::StatusOr<std::optional<v1::Observation>>(int step)>;

// A cursor over the steps of one run. It gives the fingerprint, the norm and the sketch of each
// tensor in the current step. Step 0 holds the initial state.
class ObservationReader {
 public:
  // Identifies a tensor within a step, by its phase and its name.
  using Key = std::pair<v1::Phase, std::string>;

  // Runs observe their gradients before clipping. With `clip_norm` above 0, the reader scales them
  // as clipping to that norm would.
  explicit ObservationReader(ObservationSource source, double clip_norm = 0)
      : source_(std::move(source)), clip_norm_(clip_norm) {}

  // Moves to `step`. Returns DataLoss if its observation is malformed.
  absl::Status Seek(int step);

  // Whether only the step's digest is known. Each phase is then one tensor with an empty name.
  bool is_digest() const { return !keys_.empty() && keys_[0].second.empty(); }

  // Reduces the step to its digest, so that it can be compared with one.
  absl::Status ReduceToDigest();

  // Whether the current step is past the run's last.
  bool ended() const { return current_.fingerprints().empty(); }
  // Empty for a digest, and for a model with no experts.
  const auto& routings() const { return current_.routings(); }

  // The step's tensors, in the order in which they are compared.
  const std::vector<Key>& keys() const { return keys_; }
  bool Has(const Key& key) const { return index_.contains(key); }
  bool Has(v1::Phase phase) const { return phase_norms_.contains(phase); }
  // The step must have this tensor.
  uint64_t Fingerprint(const Key& key) const { return current_.fingerprints(index_.at(key)); }

  // The remaining methods return 0 or an empty vector for anything that the step lacks.
  double Norm(const Key& key) const;
  // Returns the norm of all of a phase's tensors together.
  double Norm(v1::Phase phase) const;
  std::vector<double> Sketch(const Key& key) const;
  // Returns, by rank, what each rank's own elements add to the fingerprints of a phase.
  std::vector<uint64_t> RankFingerprints(v1::Phase phase) const;

 private:
  absl::Status Show(v1::Observation observation);
  double FactorOf(v1::Phase phase) const { return phase == v1::GRADIENT ? clip_factor_ : 1; }

  ObservationSource source_;
  double clip_norm_;
  v1::Observation current_;
  std::vector<Key> keys_;
  std::map<Key, int> index_;
  std::map<v1::Phase, double> phase_norms_;
  double clip_factor_ = 1;
};

// Returns the tensors that either run has, ordered by phase. Within a phase, those that only the
// candidate has come last.
std::vector<ObservationReader::Key> KeysOf(const ObservationReader& reference,
                                           const ObservationReader& candidate);

// Whether both runs have the tensor, with the same fingerprint.
bool HaveEqualBits(const ObservationReader& one, const ObservationReader& other,
                   const ObservationReader::Key& key);

// Returns the size that a tensor's distance is relative to: its norm plus a thousandth of its
// phase's norm. The second term matters for a tensor that should be 0 and holds only rounding.
double ScaleOf(const ObservationReader& reference, const ObservationReader::Key& key);

// Estimates ‖candidate − reference‖ / ScaleOf(reference) from the sketches. A missing tensor counts
// as zeros, and one that is not finite as infinitely far away. Without sketches it uses the
// difference of the norms, which is a lower bound.
double Distance(const ObservationReader& reference, const ObservationReader& candidate,
                const ObservationReader::Key& key);

}  // namespace lockstep
