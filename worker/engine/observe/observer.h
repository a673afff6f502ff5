#pragma once

#include <string>
#include <vector>

#include "lockstep/v1/report.pb.h"
#include "worker/engine/observe/measure.h"

namespace lockstep {

// A tensor to measure: its name in the whole model, and the elements that this rank owns.
struct Subject {
  std::string name;
  Share share;
};

// Collects what a comparison needs of each step: the fingerprints, norms and sketches of its
// tensors. All ranks must make the same calls.
class Observer {
 public:
  // `mesh` must outlive the observer.
  explicit Observer(const Mesh& mesh) : mesh_(mesh) {}

  // Measures the tensors as they are now.
  void Add(v1::Phase phase, const std::vector<Subject>& subjects, bool sketches);
  // Records a number that is the same on every rank, such as the loss.
  void Add(v1::Phase phase, const std::string& name, double number);

  // Records the fingerprint of a layer's routing, which is the same on every rank.
  void AddRouting(const std::string& module, uint64_t fingerprint);
  // Returns what was added since the last call.
  v1::Observation EndStep(int step);

 private:
  void Record(v1::Phase phase, const std::string& name, Measurement measurement);

  const Mesh& mesh_;
  v1::Observation current_;
  std::string previous_subjects_;
};

// Adds to `trace` the fingerprint and the sketch of each of `pieces` of a tensor, as far as this
// rank's `share` covers it. With no `pieces`, it measures each range of the share.
void MeasurePieces(const Share& share, std::vector<v1::Checkpoint::Piece> pieces, v1::Trace& trace);

// Says where a range lies in its tensor, in the terms of a checkpoint's manifest.
v1::Checkpoint::Piece PieceOf(const ElementRange& range);

// Returns one fingerprint that covers all the tensors and their names. Collective.
uint64_t JointFingerprint(const Mesh& mesh, const std::vector<Subject>& subjects);

}  // namespace lockstep
