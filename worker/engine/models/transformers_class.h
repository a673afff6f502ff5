// What a graph that the client exported from a class of Transformers knows of its model's folder.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace lockstep {

// A tensor as the model's files hold it; see Checkpoint.FileTensor in checkpoint.proto.
struct FileTensor {
  struct Span {
    std::string tensor;
    int64_t offset = 0;
    int64_t length = 0;
  };

  std::string name;
  std::vector<int64_t> shape;
  std::vector<Span> spans;
};

struct TransformersClass {
  // The job's `model.task` and `model.config` for which the graph was made, the latter as JSON.
  std::string task;
  std::string overrides;
  // The SHA-256 of the config.json for which it was made.
  std::string config_digest;
  // A classifier's labels, in the order of its logits.
  std::vector<std::string> labels;
  std::optional<int64_t> pad_token;
  // The tensors of the files that are not simply the model's tensor of the same name.
  std::vector<FileTensor> file_tensors;
  // The model's tensors that do not start from the folder, such as those of a new head.
  std::set<std::string> fresh;
  // The tensors of the folder that the class is known not to read, such as those of another head.
  std::set<std::string> unused;
};

}  // namespace lockstep
