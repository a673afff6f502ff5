#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/optim/recipe.h"
#include "worker/engine/optim/scaler.h"
#include "worker/engine/optim/whole_tensors.h"
#include "worker/engine/state/gradients.h"

namespace lockstep {

// Turns a rank's gradients into new parameters: it clips them, applies LARC, and gives each
// parameter to its update rule. As in PyTorch, a parameter with no gradient is skipped altogether,
// and has no optimizer state before its first update.
class Optimizer {
 public:
  // `rules` are by index. `state` must outlive the optimizer.
  Optimizer(const ModelState& state, v1::Optimizer spec, std::vector<ParameterRule> rules,
            std::optional<Scaler> scaler);

  // Collective. `norm` is the L2 norm of all gradients, which are overwritten. If there is a scaler
  // and the norm is not finite, nothing changes but the scale.
  void Step(const Gradients& gradients, const at::Tensor& norm, double learning_rate);

  // Restores a parameter's count of updates and, if there were any, its state, whose `slots` are in
  // the order of StateNames.
  absl::Status Load(int index, int64_t updates, const std::vector<InitialValue>& slots);

  // The names of the tensors that are kept for a parameter: by the job's rule, or by its own.
  static std::vector<std::string> StateNames(const v1::Optimizer& spec);
  std::vector<std::string> StateNames(int index) const {
    return rules_[index].update->StateNames();
  }
  // A tensor of the state of an entry that has been updated.
  const DistributedTensor& Slot(int entry, size_t slot) const { return slots_.at(entry).at(slot); }
  // How many steps have changed a parameter. All ranks give the same answer.
  int64_t updates(int index) const { return updates_[index]; }

  const std::optional<Scaler>& scaler() const { return scaler_; }
  void set_scaler(const std::optional<Scaler>& scaler) { scaler_ = scaler; }

 private:
  void Clip(const Gradients& gradients, const at::Tensor& norm) const;
  void ApplyLarc(const Gradients& gradients, double learning_rate) const;
  void Update(const Gradients& gradients, double learning_rate);
  // Sorts the shards that have a gradient into batches, but for rules that need whole tensors.
  std::vector<std::pair<const UpdateRule*, UpdateBatch>> BatchesOfShards(const Gradients& gradients,
                                                                         double learning_rate);
  // Returns what a parameter's rule does with whole tensors, if anything.
  std::optional<WholeTensors::Work> WholeWork(int index, const Gradients& gradients,
                                              double learning_rate);
  void NormaliseRows() const;
  // Gives an entry a state of zeros, unless it has one.
  const std::vector<DistributedTensor>& SlotsOf(int entry);
  // A batch with the parameter's settings for this step, and no tensors yet.
  UpdateBatch BatchFor(int index, double learning_rate) const;

  const ModelState& state_;
  const v1::Optimizer spec_;
  std::vector<ParameterRule> rules_;
  std::optional<Scaler> scaler_;
  std::optional<WholeTensors> whole_tensors_;            // From the first step that needs it on.
  std::vector<int64_t> updates_;                         // By index.
  std::map<int, std::vector<DistributedTensor>> slots_;  // By entry.
};

}  // namespace lockstep
