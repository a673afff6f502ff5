#pragma once

#include <optional>
#include <vector>

#include "worker/engine/observe/tracer.h"
#include "worker/engine/train/inventory.h"

namespace lockstep {

// Decides which tensors of each step a comparison measures, and measures them. All ranks must make
// the same calls.
class StepObserver {
 public:
  struct Options {
    int steps = 0;
    // Whether to sketch the parameters and their gradients at some steps.
    bool sketches = false;
    // Null unless the run is a probe. It must outlive the observer.
    const v1::Probe* probe = nullptr;
  };

  // `mesh` and `session` must outlive the observer.
  StepObserver(const Mesh& mesh, const Session& session, Options options)
      : mesh_(mesh), session_(session), options_(options), observer_(mesh) {}

  v1::Observation OfInitialState();

  // Call these three in this order. BeginStep returns the tracer with which the step must run, or
  // null.
  Tracer* BeginStep(int step, const std::vector<Tile>& tiles);
  void AddRouting(const RoutingLog& log);
  void AfterBackward(const v1::StepMetrics& metrics);
  v1::Observation EndStep();

  // Adds this rank's operator trace to `report`, if the run is a replay.
  void AddTrace(v1::Report& report);

 private:
  bool IsTraced() const;
  bool Sketches(v1::Phase phase) const;
  void Add(v1::Phase phase, const std::vector<Subject>& subjects);

  const Mesh& mesh_;
  const Session& session_;
  const Options options_;
  Observer observer_;
  int step_ = 0;
  std::optional<Tracer> tracer_;
  v1::Trace trace_;
};

}  // namespace lockstep
