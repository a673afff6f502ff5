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
  void Add(v1::Phase phase, const std::vector<Subject>& subjects, bool sketches);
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

// Measures this rank's `share` of a tensor within each of `pieces` or, if there are none, within
// each piece that it has.
void MeasurePieces(const Share& share, std::vector<v1::Checkpoint::Piece> pieces, v1::Trace& trace);

// Where a run lies in its tensor.
v1::Checkpoint::Piece PieceOf(const Run& run);

// One fingerprint for all the tensors and their names. Collective.
uint64_t JointFingerprint(const Mesh& mesh, const std::vector<Subject>& subjects);

}  // namespace lockstep
