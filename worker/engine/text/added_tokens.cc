#include "worker/engine/text/added_tokens.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/text/characters.h"

namespace lockstep {
namespace {

bool IsMatched(const Pattern& pattern, std::string_view character) {
  return pattern.Find(character, 0).value_or(std::nullopt).has_value();
}

}  // namespace

void AddedTokenFinder::Add(AddedToken token) {
  if (token.content.empty()) return;
  int32_t node = 0;
  for (const unsigned char byte : token.content) {
    const auto [edge, is_new] = edges_.try_emplace(int64_t{node} * 256 + byte, token_at_.size());
    if (is_new) token_at_.push_back(-1);
    node = edge->second;
  }
  if (token_at_[node] < 0) token_at_[node] = static_cast<int32_t>(tokens_.size());
  is_first_byte_[static_cast<unsigned char>(token.content[0])] = true;
  longest_ = std::max(longest_, token.content.size());
  any_strips_left_ = any_strips_left_ || token.strips_left;
  tokens_.push_back(std::move(token));
}

absl::Status AddedTokenFinder::Split(std::string_view passage, bool is_last, Sink sink) {
  if (tokens_.empty()) return sink(passage, std::nullopt);
  held_ += passage;
  const std::string_view text = held_;
  // Before this offset, any token is followed by at least one character.
  const size_t settled = is_last ? text.size() : text.size() - std::min(text.size(), longest_);
  while (searched_ < settled) {
    const AddedToken* token = LongestAt(searched_);
    if (token == nullptr) {
      searched_ += CharacterAt(text, searched_).size();
      continue;
    }
    const size_t end = searched_ + token->content.size();
    if (!token->stays_text && !(token->is_single_word && TouchesWord(searched_, end))) {
      const size_t first =
          token->strips_left ? std::max(SpacesBefore(searched_), passed_) : searched_;
      const size_t last = token->strips_right ? SpacesAfter(end) : end;
      if (!is_last && last == text.size()) break;
      // A token of white space is lost if the token before it has taken all of it in.
      if (first < last) {
        RETURN_IF_ERROR(sink(text.substr(passed_, first - std::min(first, passed_)), token->id));
        passed_ = last;
      }
    }
    searched_ = end;
  }
  const size_t plain = !is_last && any_strips_left_ ? SpacesBefore(searched_) : searched_;
  RETURN_IF_ERROR(sink(text.substr(passed_, plain - std::min(plain, passed_)), std::nullopt));
  passed_ = std::max(passed_, plain);

  size_t dropped = std::min(passed_, searched_);
  if (!is_last) dropped -= CharacterBefore(text, dropped).size();
  held_.erase(0, dropped);
  passed_ -= dropped;
  searched_ -= dropped;
  return absl::OkStatus();
}

const AddedToken* AddedTokenFinder::LongestAt(size_t begin) const {
  if (!is_first_byte_[static_cast<unsigned char>(held_[begin])]) return nullptr;
  const AddedToken* longest = nullptr;
  int32_t node = 0;
  for (const unsigned char byte : std::string_view(held_).substr(begin)) {
    const auto edge = edges_.find(int64_t{node} * 256 + byte);
    if (edge == edges_.end()) break;
    node = edge->second;
    if (token_at_[node] >= 0) longest = &tokens_[token_at_[node]];
  }
  return longest;
}

bool AddedTokenFinder::TouchesWord(size_t begin, size_t end) const {
  return IsMatched(word_character_, CharacterBefore(held_, begin)) ||
         IsMatched(word_character_, CharacterAt(held_, end));
}

size_t AddedTokenFinder::SpacesBefore(size_t end) const {
  while (end > passed_ && IsMatched(space_, CharacterBefore(held_, end)))
    end -= CharacterBefore(held_, end).size();
  return end;
}

size_t AddedTokenFinder::SpacesAfter(size_t begin) const {
  while (IsMatched(space_, CharacterAt(held_, begin))) begin += CharacterAt(held_, begin).size();
  return begin;
}

}  // namespace lockstep
