#include "display/cluster_text.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "display/units.h"

namespace lockstep {
namespace {

std::string StateText(const v1::Worker& worker) {
  if (worker.draining()) return worker.busy_slots() > 0 ? "draining" : "drained";
  return worker.cordoned() ? "cordoned" : "";
}

}  // namespace

std::vector<Row> WorkerRows(std::span<const v1::Worker> workers) {
  std::vector<Row> rows = {
      {"NAME", "DEVICE", "BUSY", "SLOTS", "STATE", "QUARANTINED", "ADDRESS", "ROOTS", "NUMERICS"}};
  for (const v1::Worker& worker : workers) {
    rows.push_back({worker.name(), v1::Device_Name(worker.device()),
                    absl::StrCat(worker.busy_slots()), absl::StrCat(worker.slots()),
                    StateText(worker), absl::StrJoin(worker.quarantined_slots(), ","),
                    worker.address(), absl::StrJoin(worker.data_roots(), ","), worker.numerics()});
  }
  return rows;
}

std::string WorkersText(const v1::ListWorkersResponse& list) {
  return Table(WorkerRows(std::vector(list.workers().begin(), list.workers().end())));
}

std::string WorkerText(const v1::Worker& worker) { return Table(WorkerRows({&worker, 1})); }

std::string TeamsText(const v1::ListTeamsResponse& list) {
  std::vector<Row> rows = {{"TEAM", "BUSY", "QUOTA", "MAX PRIORITY", "DATA ROOTS"}};
  for (const v1::Team& team : list.teams()) {
    rows.push_back({team.name(), absl::StrCat(team.busy_slots()),
                    team.has_quota() ? absl::StrCat(team.quota()) : "",
                    team.has_max_priority() ? absl::StrCat(team.max_priority()) : "",
                    absl::StrJoin(team.data_roots(), ",")});
  }
  return Table(rows);
}

std::string TeamText(const v1::Team& team) {
  v1::ListTeamsResponse list;
  *list.add_teams() = team;
  return TeamsText(list);
}

std::string TokensText(const v1::ListTokensResponse& list) {
  std::vector<Row> rows = {{"NAME", "ROLE", "TEAM", "CREATED", "EXPIRES"}};
  for (const v1::Token& token : list.tokens()) {
    rows.push_back({token.name(), absl::AsciiStrToLower(v1::Token::Role_Name(token.role())),
                    token.team(), token.has_create_time() ? TimeText(token.create_time()) : "",
                    token.has_expire_time() ? TimeText(token.expire_time()) : ""});
  }
  return Table(rows);
}

}  // namespace lockstep
