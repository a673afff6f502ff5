// Reduces the observation of a step to a few numbers, which are equal for steps with equal bits.
// The job database stores them, so their formulas are part of its format.

#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// For each phase, a hash of the names and fingerprints of its tensors, in any order. It is 0 for a
// phase that has none.
struct StepDigest {
  static StepDigest FromBytes(std::string_view bytes);
  std::string ToBytes() const;

  uint64_t Of(v1::Phase phase) const { return phases.at(phase - 1); }

  // Returns an observation in which each phase is one tensor with an empty name and a norm of 0.
  v1::Observation AsObservation(int step) const;

  bool operator==(const StepDigest&) const = default;

  std::array<uint64_t, v1::BUFFER> phases = {};
};

// The tensors of a step. Most steps have the same as the step before.
class StepLayout {
 public:
  // Takes the subjects of `observation`.
  explicit StepLayout(const v1::Observation& observation);

  // A hash of the subjects and their order.
  int64_t id() const { return static_cast<int64_t>(id_); }

  // An observation that has nothing but the subjects.
  const v1::Observation& subjects() const { return subjects_; }

  // Returns DataLoss unless `observation` has a fingerprint for each tensor.
  absl::StatusOr<StepDigest> Digest(const v1::Observation& observation) const;

 private:
  v1::Observation subjects_;
  std::vector<uint64_t> name_hashes_;
  uint64_t id_ = 0;
};

}  // namespace lockstep
