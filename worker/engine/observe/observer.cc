#include "worker/engine/observe/observer.h"

#include <bit>
#include <cmath>
#include <utility>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {
namespace {

std::vector<Measurement> MeasureAll(const Mesh& mesh, const std::vector<Subject>& subjects) {
  std::vector<Share> shares;
  shares.reserve(subjects.size());
  for (const Subject& subject : subjects) shares.push_back(subject.share);
  return Measure(mesh, shares);
}

}  // namespace

void Observer::Add(v1::Phase phase, const std::vector<Subject>& subjects) {
  const std::vector<Measurement> results = MeasureAll(mesh_, subjects);
  for (size_t i = 0; i < subjects.size(); ++i) Record(phase, subjects[i].name, results[i]);
}

void Observer::Add(v1::Phase phase, const std::string& name, double number) {
  Record(phase, name, {std::bit_cast<uint64_t>(number), std::abs(number)});
}

void Observer::Record(v1::Phase phase, const std::string& name, Measurement measurement) {
  v1::Observation::Subject& subject = *current_.add_subjects();
  subject.set_phase(phase);
  subject.set_tensor(name);
  current_.add_fingerprints(measurement.fingerprint);
  current_.add_norms(measurement.norm);
}

v1::Observation Observer::EndStep(int step) {
  v1::Observation observation = std::exchange(current_, {});
  observation.set_step(step);
  std::string subjects;
  for (const auto& subject : observation.subjects()) subject.AppendToString(&subjects);
  if (subjects == std::exchange(previous_subjects_, subjects)) observation.clear_subjects();
  return observation;
}

uint64_t JointFingerprint(const Mesh& mesh, const std::vector<Subject>& subjects) {
  const std::vector<Measurement> results = MeasureAll(mesh, subjects);
  uint64_t joint = 0;
  for (size_t i = 0; i < subjects.size(); ++i) {
    uint64_t term = results[i].fingerprint;
    for (const unsigned char byte : subjects[i].name) term = HashElement(byte, term);
    joint += term;
  }
  return joint;
}

}  // namespace lockstep
