#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "worker/engine/text/pattern.h"

namespace lockstep {

// A token that is found in the text as a whole, before the text is split into words.
struct AddedToken {
  std::string content;
  int32_t id = 0;
  // Whether the token counts only where no letter or digit is next to it.
  bool is_single_word = false;
  // Whether the token takes in the white space before it, and that after it.
  bool strips_left = false;
  bool strips_right = false;
  // Whether the token's content stays ordinary text. It still hides the tokens that it overlaps.
  bool stays_text = false;
};

// Finds added tokens in a text that arrives in passages. As in the tokenizers library, the leftmost
// token wins, and then the longest. The time does not grow with the number of tokens. Not
// thread-safe.
class AddedTokenFinder {
 public:
  // Takes ordinary text, and the id of the added token that follows it, if one does.
  using Sink = absl::FunctionRef<absl::Status(std::string_view text, std::optional<int32_t> id)>;

  void Add(AddedToken token);

  // Passes on the next passage, which must consist of whole UTF-8 characters. Unless `is_last`, it
  // holds back what later text could make part of a token. Only the last call of `sink` has no id.
  absl::Status Split(std::string_view passage, bool is_last, Sink sink);

  size_t held_bytes() const { return held_.size(); }

 private:
  const AddedToken* LongestAt(size_t begin) const;
  // Whether a letter or a digit is next to the bytes [begin, end) of `held_`.
  bool TouchesWord(size_t begin, size_t end) const;
  // These return where the white space that ends or begins at an offset of `held_` has its other
  // end.
  size_t SpacesBefore(size_t end) const;
  size_t SpacesAfter(size_t begin) const;

  std::vector<AddedToken> tokens_;
  // A trie of the tokens' bytes, whose root is node 0. An edge's key is 256 × its node + its byte.
  absl::flat_hash_map<int64_t, int32_t> edges_;
  // For each node, the index of the token that ends there, or -1.
  std::vector<int32_t> token_at_ = {-1};
  std::array<bool, 256> is_first_byte_ = {};
  size_t longest_ = 0;
  bool any_strips_left_ = false;
  Pattern word_character_ =
      Pattern::Compile(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}])").value();
  Pattern space_ = Pattern::Compile(R"(\s)").value();

  // The text that is held back, after one character that has been passed on already.
  std::string held_;
  // The offsets in `held_` up to which the text has been passed on, and has been searched.
  size_t passed_ = 0;
  size_t searched_ = 0;
};

}  // namespace lockstep
