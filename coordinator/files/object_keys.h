// Where a cluster's files lie in object storage, below PREFIX/CLUSTER_ID/:
//   lockstep.json                 marks the prefix as this cluster's, and has the layout's version
//   shards/ATTEMPT.STEP/DIGEST    a shard
//   files/team-NAME/DIGEST.NONCE  an input of one team
//   files/admins/DIGEST.NONCE     an input from a caller of no team
//
// A nonce is the time of the upload's start and a random number, so no input is ever overwritten.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/io/file.h"

namespace lockstep {

inline constexpr char kMarkerKey[] = "lockstep.json";

// The name under which the database has the folder of a checkpoint in object storage.
inline std::string BucketFolder(std::string_view attempt_id, int step) {
  return absl::StrCat("bucket/", attempt_id, ".", step);
}

inline bool IsBucketFolder(std::string_view folder) { return folder.starts_with("bucket/"); }

// What the keys of all shards in such a folder start with.
inline std::string FolderPrefix(std::string_view folder) {
  return absl::StrCat("shards/", absl::StripPrefix(folder, "bucket/"), "/");
}

inline std::string AttemptPrefix(std::string_view attempt_id) {
  return absl::StrCat("shards/", attempt_id, ".");
}

struct ShardKey {
  std::string attempt_id;
  std::string folder;
};

inline std::optional<ShardKey> ParseShardKey(std::string_view key) {
  if (!absl::ConsumePrefix(&key, "shards/")) return std::nullopt;
  const std::string_view name = key.substr(0, key.find('/'));
  return ShardKey{std::string(name.substr(0, name.find('.'))), absl::StrCat("bucket/", name)};
}

// An input's name in the InputStore is DIGEST in a folder, and TEAM/DIGEST in object storage.
inline std::string ObjectName(std::string_view team, std::string_view digest) {
  return absl::StrCat(team, "/", digest);
}

inline bool IsObjectName(std::string_view name) { return name.find('/') != std::string::npos; }

inline std::string DigestInName(const std::string& name) { return name.substr(name.find('/') + 1); }

inline std::string TeamInName(const std::string& name) {
  return IsObjectName(name) ? name.substr(0, name.find('/')) : "";
}

// What the keys of all uploads of an input start with.
inline std::string InputPrefix(std::string_view name) {
  return absl::StrCat(name.starts_with('/') ? "files/admins" : "files/team-", name, ".");
}

// The inverse of InputPrefix, for a whole key.
inline std::optional<std::string> ParseInputKey(std::string_view key) {
  if (!absl::ConsumePrefix(&key, "files/admins") && !absl::ConsumePrefix(&key, "files/team-"))
    return std::nullopt;
  return std::string(key.substr(0, key.rfind('.')));
}

inline std::string NewNonce() {
  return absl::StrCat(absl::ToUnixSeconds(absl::Now()) + 1, "-", RandomHex());
}

// Returns when the upload of an input began, rounded up to a second.
inline absl::Time StartOfUpload(std::string_view key) {
  const std::string_view nonce = key.substr(key.rfind('.') + 1);
  int64_t seconds = 0;
  return absl::SimpleAtoi(nonce.substr(0, nonce.find('-')), &seconds)
             ? absl::FromUnixSeconds(seconds)
             : absl::InfiniteFuture();
}

}  // namespace lockstep
