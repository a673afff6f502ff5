// What a model knows of its LoRA adapter; see Checkpoint.Adapter in checkpoint.proto.
#pragma once

#include <c10/core/ScalarType.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// The nodes of a layer's adapter are in a module with the layer's path and this suffix.
inline constexpr std::string_view kAdapterModule = ".lora";

struct Adapter {
  // The numbers are indices of the graph's state.
  struct Layer {
    std::string module;
    int weight = 0;
    int a = 0;
    int b = 0;
    bool is_transposed = false;
  };

  std::vector<Layer> layers;
  double scale = 1;
  // Whether every `b` starts as zeros, so that the model starts as it is without the adapter.
  bool is_fresh = true;
  // The dtype of the model's floats. A frozen weight may be stored in a narrower one.
  c10::ScalarType dtype = c10::kFloat;
  std::string config_json;
  // The index of each tensor of a PEFT folder, by its name there.
  std::map<std::string, int> peft_names;
};

}  // namespace lockstep
