#include "coordinator/store/team_store.h"

#include <algorithm>

#include "common/spec/names.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {

absl::Status Teams::Load() {
  ASSIGN_OR_RETURN(const auto teams, database_.Messages<v1::Team>("SELECT message FROM teams", {}));
  for (const v1::Team& team : teams) teams_[team.name()] = team;
  return absl::OkStatus();
}

v1::Team Teams::Named(const std::string& name) const {
  if (const auto found = teams_.find(name); found != teams_.end()) return found->second;
  v1::Team team;
  team.set_name(name);
  return team;
}

absl::Status Teams::Set(v1::Team team) {
  RETURN_IF_ERROR(CheckPlainName("the team's name", team.name()));
  RETURN_IF_ERROR(CheckRange("quota", team.quota(), 0, INT32_MAX));
  RETURN_IF_ERROR(CheckRange("max_priority", team.max_priority(), kLeastPriority, -kLeastPriority));
  for (const std::string& root : team.data_roots())
    RETURN_IF_ERROR(CheckPlainName("a data root's name", root));
  team.clear_busy_slots();
  RETURN_IF_ERROR(database_.Execute("REPLACE INTO teams VALUES (?, ?)",
                                    {team.name(), Database::Blob{team.SerializeAsString()}}));
  teams_[team.name()].Swap(&team);
  return absl::OkStatus();
}

absl::Status CheckAllowance(const v1::Team& team, const v1::JobSpec& run) {
  if (team.has_max_priority() && run.priority() > team.max_priority()) {
    return absl::PermissionDeniedError(absl::StrCat("priority is ", run.priority(), ", and team ",
                                                    team.name(), " may give at most ",
                                                    team.max_priority()));
  }
  for (const std::string& root : DataRoots(run)) {
    if (std::ranges::count(team.data_roots(), root) > 0) continue;
    return absl::PermissionDeniedError(
        absl::StrCat("team ", team.name(), " has no data root ", root,
                     "; an admin gives it one with `lockstep teams set`"));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
