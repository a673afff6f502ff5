#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/io/json.h"

namespace lockstep {

using TokenIds = std::vector<int32_t>;

// Encodes single words with byte-pair encoding, as the `model` section of a byte-level
// tokenizer.json defines it. Not thread-safe.
class Merges {
 public:
  // Returns InvalidArgument for a feature that is not implemented, and may throw Json::exception if
  // `model` is malformed.
  static absl::StatusOr<Merges> Read(const Json& model);

  // Appends the tokens of `word` to `ids`.
  void Encode(std::string_view word, TokenIds& ids);

 private:
  struct Merge {
    int32_t rank = 0;
    int32_t result = 0;
  };

  TokenIds Compute(std::string_view word) const;

  // The token of each byte. It is -1 for a byte that has none, and such a byte is dropped.
  std::array<int32_t, 256> byte_ids_ = {};
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
  // If the model sets ignore_merges, this is its vocabulary, and a word in it becomes one token
  // without any merging. Otherwise it is empty.
  absl::flat_hash_map<std::string, int32_t> whole_words_;
  // A cache of the short words that were encoded recently.
  absl::flat_hash_map<std::string, TokenIds> recent_;
};

}  // namespace lockstep
