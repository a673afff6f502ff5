#include "coordinator/api/access_control.h"

#include <fcntl.h>
#include <openssl/rand.h>

#include <algorithm>
#include <array>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/io/digest.h"
#include "common/log.h"
#include "common/net/access.h"
#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/names.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTokens = 10'000;
constexpr int kMaxOpenCalls = 1000;
constexpr absl::Duration kBurst = absl::Seconds(10);

// A secret has 256 random bits, so its stored digest needs no slow hash.
absl::StatusOr<std::string> NewSecret() {
  std::array<unsigned char, 32> bytes = {};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1)
    return absl::InternalError("the system gives no random numbers");
  return "ls_" + absl::BytesToHexString({reinterpret_cast<char*>(bytes.data()), bytes.size()});
}

absl::Status MakeTokenFile(const Path& path) {
  if (path.empty() || Exists(path)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string secret, NewSecret());
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (const int cause = errno; descriptor < 0)
    return absl::ErrnoToStatus(cause, "cannot create " + path.string());
  const File file(descriptor, path.string());
  RETURN_IF_ERROR(file.WriteAt(0, secret + "\n"));
  LogEvent("token_file_made", path.string(), {});
  return file.Sync();
}

std::string RoleText(v1::Token::Role role) {
  return absl::AsciiStrToLower(v1::Token::Role_Name(role));
}

absl::Status CheckPermission(const v1::Token& token, Permission permission) {
  const auto is = [&](auto... roles) { return ((token.role() == roles) || ...); };
  const auto [is_given, whose] = [&]() -> std::pair<bool, const char*> {
    using T = v1::Token;
    switch (permission) {
      case Permission::kRead:
        return {is(T::ADMIN, T::MEMBER, T::VIEWER), "a viewer, a member or an admin"};
      case Permission::kWrite:
        return {is(T::ADMIN, T::MEMBER), "a member or an admin"};
      case Permission::kFetch:
        return {is(T::ADMIN, T::MEMBER, T::WORKER), "a member or an admin"};
      case Permission::kMonitor:
        return {is(T::ADMIN, T::VIEWER) && token.team().empty(), "a viewer of no team or an admin"};
      case Permission::kAdminister:
        return {is(T::ADMIN), "an admin"};
      case Permission::kWork:
        break;
    }
    return {is(T::WORKER), "a worker"};
  }();
  if (is_given) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("the token ", token.name(), " has the role ",
                                                  RoleText(token.role()),
                                                  ", and this needs that of ", whose));
}

absl::Status CheckNewToken(const v1::Token& token) {
  RETURN_IF_ERROR(CheckPlainName("the token's name", token.name()));
  if (token.role() == v1::Token::ROLE_UNSPECIFIED || !v1::Token::Role_IsValid(token.role()))
    return BadInput("a token needs a role: admin, member, viewer or worker");
  if (token.team().empty())
    return token.role() == v1::Token::MEMBER ? BadInput("a member needs a team") : absl::OkStatus();
  if (token.role() == v1::Token::ADMIN || token.role() == v1::Token::WORKER)
    return BadInput("the role ", RoleText(token.role()), " serves all teams; leave the team out");
  return CheckPlainName("the team", token.team());
}

}  // namespace

void Caller::Log(std::string_view event, const std::string& key, const std::string& subject) const {
  LogEvent(event, "on request", {{key, subject}, {"by", token.name()}});
}

absl::Status AccessControl::Load() {
  RETURN_IF_ERROR(database_.Read("SELECT digest, message FROM tokens", {}, [&](const auto& row) {
    return row.Parse(1, entries_[std::string(row.Bytes(0))].token);
  }));
  RETURN_IF_ERROR(MakeTokenFile(options_.admin_token_file));
  RETURN_IF_ERROR(MakeTokenFile(options_.worker_token_file));
  return ReadFiles();
}

void AccessControl::Reload() {
  const absl::Status status = ReadFiles();
  LOG_IF_EVERY_N_SEC(WARNING, !status.ok(), 60) << "the earlier token stays: " << status.message();
}

absl::Status AccessControl::ReadFiles() {
  absl::Status status;
  for (const auto& [path, role] : {std::pair(options_.admin_token_file, v1::Token::ADMIN),
                                   {options_.worker_token_file, v1::Token::WORKER}}) {
    if (path.empty()) continue;
    const absl::StatusOr<std::string> secret = ReadTokenFile(path);
    status.Update(secret.status());
    if (!secret.ok()) continue;
    const std::string name = RoleText(role) + "-token-file";
    const std::string digest = DigestOf(*secret);
    const absl::MutexLock lock(mutex_);
    if (const auto known = entries_.find(digest); known != entries_.end()) {
      if (known->second.token.name() == name) continue;
      status.Update(BadInput(path.string(), " holds the secret of another token; give it its own"));
      continue;
    }
    if (const auto earlier = FindByName(name); earlier != entries_.end()) entries_.erase(earlier);
    Entry& entry = entries_[digest];
    entry.is_from_file = true;
    entry.token.set_name(name);
    entry.token.set_role(role);
  }
  return status;
}

absl::StatusOr<Caller> AccessControl::Authorize(std::string_view secret, Permission permission) {
  if (!asks_for_tokens()) {
    Caller anyone;
    anyone.token.set_role(v1::Token::ADMIN);
    return anyone;
  }
  if (secret.empty()) {
    return absl::UnauthenticatedError(
        "the coordinator asks for a token; give it as --token-file or LOCKSTEP_TOKEN");
  }
  const std::string digest = DigestOf(secret);
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(Entry * entry, Find(digest));
  RETURN_IF_ERROR(CheckPermission(entry->token, permission));
  if (entry->token.role() != v1::Token::WORKER) RETURN_IF_ERROR(CountCall(*entry));
  return Caller{entry->token, digest, entry->calls};
}

absl::Status AccessControl::Recheck(const Caller& caller) {
  if (!asks_for_tokens()) return absl::OkStatus();
  const absl::MutexLock lock(mutex_);
  return Find(caller.digest).status();
}

absl::StatusOr<AccessControl::Entry*> AccessControl::Find(const std::string& digest) {
  const auto found = entries_.find(digest);
  if (found == entries_.end())
    return absl::UnauthenticatedError("the token is unknown or was revoked; ask an admin for one");
  const v1::Token& token = found->second.token;
  if (token.has_expire_time() && FromProto(token.expire_time()) < absl::Now()) {
    return absl::UnauthenticatedError(
        absl::StrCat("the token ", token.name(), " has expired; ask an admin for a new one"));
  }
  return &found->second;
}

absl::Status AccessControl::CountCall(Entry& entry) const {
  const auto refuse = [&](const std::string& limit) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the token ", entry.token.name(), " may ", limit, "; try again shortly"));
  };
  if (entry.calls.use_count() > kMaxOpenCalls)
    return refuse(absl::StrCat("have ", kMaxOpenCalls, " calls open"));
  const absl::Time now = SteadyNow();
  const absl::Time refill_time =
      std::max(entry.refill_time, now) + absl::Seconds(1) / options_.calls_per_second;
  if (refill_time > now + kBurst)
    return refuse(absl::StrCat("make ", options_.calls_per_second, " calls a second"));
  entry.refill_time = refill_time;
  return absl::OkStatus();
}

std::map<std::string, AccessControl::Entry>::iterator AccessControl::FindByName(
    const std::string& name) {
  return std::ranges::find(entries_, name,
                           [](const auto& entry) { return entry.second.token.name(); });
}

absl::StatusOr<v1::Token> AccessControl::Create(const v1::CreateTokenRequest& request) {
  if (!asks_for_tokens()) {
    return absl::FailedPreconditionError(
        "this coordinator asks for no tokens; start it with --admin-token-file FILE");
  }
  v1::Token token;
  token.set_role(request.token().role());
  token.set_team(request.token().team());
  token.set_name(request.token().name().empty() ? "t-" + RandomHex() : request.token().name());
  RETURN_IF_ERROR(CheckNewToken(token));
  if (token.name().ends_with("-token-file"))
    return BadInput("names that end in -token-file are those of the coordinator's own files");
  const absl::Time now = absl::Now();
  *token.mutable_create_time() = ToProto(now);
  if (request.has_lifetime()) {
    const absl::Duration lifetime = FromProto(request.lifetime());
    if (lifetime <= absl::ZeroDuration() || lifetime > absl::Hours(1'000'000))
      return BadInput("a token's lifetime must be above 0, and at most 100 years");
    *token.mutable_expire_time() = ToProto(now + lifetime);
  }
  ASSIGN_OR_RETURN(const std::string secret, NewSecret());

  const absl::MutexLock changing(changing_);
  const std::vector<v1::Token> others = List();
  if (std::ranges::count(others, token.name(), &v1::Token::name) > 0) {
    return absl::AlreadyExistsError(
        absl::StrCat("there is a token named ", token.name(), "; revoke it, or use another name"));
  }
  if (others.size() >= kMaxTokens)
    return absl::ResourceExhaustedError(
        absl::StrCat("there are ", kMaxTokens, " tokens; revoke some"));
  RETURN_IF_ERROR(
      database_.Execute("INSERT INTO tokens VALUES (?, ?, ?)",
                        {token.name(), DigestOf(secret), Blob{token.SerializeAsString()}}));
  const absl::MutexLock lock(mutex_);
  entries_[DigestOf(secret)].token = token;
  token.set_secret(secret);
  return token;
}

std::vector<v1::Token> AccessControl::List() {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::Token> tokens;
  tokens.reserve(entries_.size());
  for (const auto& [digest, entry] : entries_) tokens.push_back(entry.token);
  std::ranges::sort(tokens, {}, &v1::Token::name);
  return tokens;
}

absl::Status AccessControl::Revoke(const std::string& name) {
  const absl::MutexLock changing(changing_);
  {
    const absl::MutexLock lock(mutex_);
    const auto found = FindByName(name);
    if (found == entries_.end()) {
      return absl::NotFoundError(
          absl::StrCat("there is no token named ", name, "; `lockstep token list` shows them"));
    }
    if (found->second.is_from_file) {
      return absl::FailedPreconditionError(
          absl::StrCat("to end that token, put a new secret in the coordinator's --", name));
    }
  }
  RETURN_IF_ERROR(database_.Execute("DELETE FROM tokens WHERE name = ?", {name}));
  const absl::MutexLock lock(mutex_);
  entries_.erase(FindByName(name));
  return absl::OkStatus();
}

}  // namespace lockstep
