#include "coordinator/store/step_digest.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

// The finaliser of SplitMix64. It is a bijection, so one changed fingerprint always changes a
// digest.
uint64_t Mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

uint64_t HashOfName(std::string_view name) {
  uint64_t hash = Mix(name.size() + 1);
  for (size_t at = 0; at < name.size(); at += sizeof(hash)) {
    uint64_t word = 0;
    std::memcpy(&word, name.data() + at, std::min(sizeof(word), name.size() - at));
    hash = Mix(hash ^ word);
  }
  return hash;
}

}  // namespace

StepDigest StepDigest::FromBytes(std::string_view bytes) {
  StepDigest digest;
  std::memcpy(digest.phases.data(), bytes.data(), std::min(bytes.size(), sizeof(digest.phases)));
  return digest;
}

std::string StepDigest::ToBytes() const {
  return {reinterpret_cast<const char*>(phases.data()), sizeof(phases)};
}

v1::Observation StepDigest::AsObservation(int step) const {
  v1::Observation observation;
  observation.set_step(step);
  for (size_t index = 0; index < phases.size(); ++index) {
    if (phases[index] == 0) continue;
    observation.add_subjects()->set_phase(static_cast<v1::Phase>(index + 1));
    observation.add_fingerprints(phases[index]);
    observation.add_norms(0);
  }
  return observation;
}

StepLayout::StepLayout(const v1::Observation& observation) {
  *subjects_.mutable_subjects() = observation.subjects();
  for (const v1::Observation::Subject& subject : observation.subjects()) {
    name_hashes_.push_back(HashOfName(subject.tensor()));
    id_ = Mix(id_ + name_hashes_.back() + subject.phase());
  }
}

absl::StatusOr<StepDigest> StepLayout::Digest(const v1::Observation& observation) const {
  const auto damaged = [&] {
    return absl::DataLossError(
        absl::StrCat("the observation of step ", observation.step(), " is damaged"));
  };
  if (observation.fingerprints_size() != std::ssize(name_hashes_)) return damaged();
  StepDigest digest;
  for (int index = 0; index < observation.fingerprints_size(); ++index) {
    const size_t slot = subjects_.subjects(index).phase() - 1;
    if (slot >= digest.phases.size()) return damaged();
    digest.phases[slot] += Mix(name_hashes_[index] ^ Mix(observation.fingerprints(index)));
  }
  return digest;
}

}  // namespace lockstep
