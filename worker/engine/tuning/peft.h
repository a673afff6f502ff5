// Reads and writes what PEFT keeps in an adapter's folder.
#pragma once

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/model.h"
#include "worker/engine/models/weight_files.h"

namespace lockstep {

inline constexpr char kPeftPrefix[] = "base_model.model.";
inline constexpr char kLoraA[] = ".lora_A.weight";
inline constexpr char kLoraB[] = ".lora_B.weight";

// The job's `model.lora`, completed from the folder that it may start from.
struct LoraSettings {
  v1::Model::Lora spec;
  // Whether the scale is alpha / √rank, as under PEFT's use_rslora.
  bool is_rank_stabilised = false;
  // The tensors of that folder, under the model's names.
  Weights initial;
};

// InvalidArgument: the folder is damaged, disagrees with `spec`, or needs more than plain LoRA.
absl::StatusOr<LoraSettings> ReadLoraSettings(const v1::Model::Lora& spec, const Inputs& inputs);

// Returns the adapter_config.json of `adapter`, beside which the modules `trained` train in full.
std::string PeftConfig(const LoraSettings& settings, const Adapter& adapter,
                       const std::set<std::string>& trained, const Model& model);

}  // namespace lockstep
