#pragma once

#include <string>
#include <vector>

#include "lockstep/v1/report.pb.h"
#include "worker/engine/observe/measure.h"

namespace lockstep {

// A logical tensor to be fingerprinted.
struct Subject {
  std::string name;
  Share share;
};

// Builds the observations of a run, a step at a time. All ranks must make the same calls.
class Observer {
 public:
  // `mesh` must outlive the observer.
  explicit Observer(const Mesh& mesh) : mesh_(mesh) {}

  // Measures the tensors as they are now.
  void Add(v1::Phase phase, const std::vector<Subject>& subjects);
  // For a number that every rank has.
  void Add(v1::Phase phase, const std::string& name, double number);

  // Returns what was added since the last call.
  v1::Observation EndStep(int step);

 private:
  void Record(v1::Phase phase, const std::string& name, Measurement measurement);

  const Mesh& mesh_;
  v1::Observation current_;
  std::string previous_subjects_;
};

// One fingerprint for all the tensors and their names. Collective.
uint64_t JointFingerprint(const Mesh& mesh, const std::vector<Subject>& subjects);

}  // namespace lockstep
