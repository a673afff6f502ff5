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

// Byte-pair encoding of single words, by the `model` of a byte-level tokenizer.json.
class Merges {
 public:
  // May throw Json::exception if the model is malformed.
  static absl::StatusOr<Merges> Read(const Json& model);

  void Encode(std::string_view word, TokenIds& ids);

 private:
  struct Merge {
    int32_t rank = 0;
    int32_t result = 0;
  };

  TokenIds Compute(std::string_view word) const;

  // -1 for a byte with no token, which is dropped.
  std::array<int32_t, 256> byte_ids_ = {};
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
  // The words that are taken whole, if the model says ignore_merges; in the vocabulary's spelling.
  absl::flat_hash_map<std::string, int32_t> whole_words_;
  absl::flat_hash_map<std::string, TokenIds> recent_;
};

}  // namespace lockstep
