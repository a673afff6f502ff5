#include "worker/engine/text/merges.h"

#include <algorithm>
#include <functional>
#include <queue>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr size_t kRecentWords = 1 << 17;
constexpr size_t kRecentWordBytes = 64;
constexpr int32_t kNone = -1;

// The character that stands for each byte in a byte-level vocabulary. A visible Latin-1 byte stands
// for itself, and the other bytes take U+0100 and the following characters, in order.
const std::array<std::string, 256> kSpellings = [] {
  std::array<std::string, 256> spellings;
  for (int byte = 0, next = 0x100; byte < 256; ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const int code = is_visible ? byte : next++;
    if (code >= 0x80) spellings[byte] += static_cast<char>(0xC0 | code >> 6);
    spellings[byte] += static_cast<char>(code < 0x80 ? code : 0x80 | (code & 0x3F));
  }
  return spellings;
}();

bool IsUnset(const Json& model, const char* key) {
  const Json value = model.value(key, Json());
  return value.is_null() || value == Json("") || value == 0 || value == false;
}

}  // namespace

absl::StatusOr<Merges> Merges::Read(const Json& model) {
  if (model.value("type", "BPE") != "BPE") return BadInput("its model is ", model["type"].dump());
  std::vector<std::string_view> unimplemented;
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix",
                          "byte_fallback", "fuse_unk"}) {
    if (!IsUnset(model, key)) unimplemented.emplace_back(key);
  }
  if (!unimplemented.empty())
    return BadInput("its model sets ", absl::StrJoin(unimplemented, " and "));
  absl::flat_hash_map<std::string, int32_t> vocabulary;
  for (const auto& [token, id] : model.at("vocab").items()) vocabulary[token] = id.get<int32_t>();
  const auto id_of = [&](const std::string& token, int32_t otherwise) {
    const auto found = vocabulary.find(token);
    return found == vocabulary.end() ? otherwise : found->second;
  };

  Merges read;
  const int32_t unknown = IsUnset(model, "unk_token") ? kNone : id_of(model["unk_token"], kNone);
  for (int byte = 0; byte < 256; ++byte) read.byte_ids_[byte] = id_of(kSpellings[byte], unknown);
  if (!IsUnset(model, "unk_token") && std::ranges::count(read.byte_ids_, kNone) > 0)
    return BadInput("its unk_token ", model["unk_token"].dump(), " is outside its vocabulary");
  int32_t rank = 0;
  for (const Json& entry : model.at("merges")) {
    std::pair<std::string, std::string> parts;
    if (entry.is_string()) {
      parts = absl::StrSplit(entry.get_ref<const std::string&>(), absl::MaxSplits(' ', 1));
    } else {
      parts = {entry.at(0), entry.at(1)};
    }
    const std::pair ids = {id_of(parts.first, kNone), id_of(parts.second, kNone)};
    const int32_t result = id_of(parts.first + parts.second, kNone);
    if (ids.first < 0 || ids.second < 0 || result < 0) {
      return BadInput("its merge ", entry.dump(), " is outside its vocabulary");
    }
    read.merges_[ids] = {rank++, result};
  }
  if (!IsUnset(model, "ignore_merges")) read.whole_words_ = std::move(vocabulary);
  return read;
}

void Merges::Encode(std::string_view word, TokenIds& ids) {
  const auto append = [&](const TokenIds& more) {
    ids.insert(ids.end(), more.begin(), more.end());
  };
  if (word.size() > kRecentWordBytes) return append(Compute(word));
  if (const auto known = recent_.find(word); known != recent_.end()) return append(known->second);
  if (recent_.size() >= kRecentWords) recent_.clear();
  append(recent_.emplace(word, Compute(word)).first->second);
}

TokenIds Merges::Compute(std::string_view word) const {
  TokenIds ids;
  std::string spelt;
  for (const unsigned char byte : word) {
    if (byte_ids_[byte] != kNone) ids.push_back(byte_ids_[byte]);
    spelt += kSpellings[byte];
  }
  if (const auto whole = whole_words_.find(spelt); whole != whole_words_.end())
    return {whole->second};

  // The tokens form a linked list. The merge of the lowest rank is applied first, and where it fits
  // in several places, in the leftmost.
  const auto size = static_cast<int32_t>(ids.size());
  std::vector<int32_t> before(size);
  std::vector<int32_t> after(size);
  using Candidate = std::pair<int32_t, int32_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || ids[left] == kNone || after[left] == size) return nullptr;
    const auto found = merges_.find(std::pair(ids[left], ids[after[left]]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  const auto offer = [&](int32_t left) {
    if (const Merge* merge = merge_at(left)) queue.emplace(merge->rank, left);
  };
  for (int32_t i = 0; i < size; ++i) {
    before[i] = i - 1;
    after[i] = i + 1;
    offer(i);
  }
  while (!queue.empty()) {
    const auto [rank, left] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;
    ids[left] = merge->result;
    ids[after[left]] = kNone;
    after[left] = after[after[left]];
    if (after[left] < size) before[after[left]] = left;
    offer(before[left]);
    offer(left);
  }
  std::erase(ids, kNone);
  return ids;
}

}  // namespace lockstep
