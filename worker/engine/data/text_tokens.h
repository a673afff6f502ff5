#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/files/array.h"
#include "worker/engine/graph/signature.h"

namespace lockstep {

// How much of a text to tokenise.
struct TextWork {
  enum Kind : uint8_t {
    // Tokenises only the first million tokens, or one sample if that is longer. The whole file is
    // checked to be well-formed.
    kCheck,
    // Tokenises everything, but keeps only the number of tokens.
    kCount,
    // Tokenises nothing, as the inputs have what StoreTokens wrote; see TokensMember.
    kRead,
  };
  Kind kind = kCheck;
};

// A job's data, with what tokenising needs to know about the model.
struct TextSource {
  v1::Data spec;
  // The input folder that holds tokenizer.json.
  std::string model_folder;
  // The token ids that the model accepts.
  Bounds ids;
  // The model's eos_token_id, which ends each document of a JSON Lines file.
  std::optional<int64_t> end_token;
  // For a classifier: its labels, and the token that it takes for padding.
  std::vector<std::string> labels = {};
  std::optional<int64_t> pad_token = {};
  // Whether the loss is that of `loss.dpo`.
  bool wants_pairs = false;
  // Whether the model is known to keep the documents of a row apart, given their `position_ids`.
  bool separates_documents = false;
  // Whether the model takes any length that the bounds of its inputs allow.
  bool takes_any_length = false;
};

// Returns the ids of the file `source.spec.text` as a 1-D array. The array can be read only if
// `work` is kRead; otherwise it has a shape but no file.
absl::StatusOr<Array> TokensOfText(const TextSource& source, const Inputs& inputs,
                                   const TextWork& work);

// Writes the ids of the whole text to `output` as 32-bit integers, and returns that file's digest.
absl::StatusOr<std::string> StoreTokens(const TextSource& source, const Inputs& inputs,
                                        const Path& output);

}  // namespace lockstep
