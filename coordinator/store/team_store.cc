#include "coordinator/store/team_store.h"

#include "common/spec/names.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {

absl::Status TeamStore::Load() {
  ASSIGN_OR_RETURN(const auto teams,
                   database_.ReadMessages<v1::Team>("SELECT message FROM teams", {}));
  for (const v1::Team& team : teams) teams_[team.name()] = team;
  return absl::OkStatus();
}

v1::Team TeamStore::Get(const std::string& name) const {
  if (const auto found = teams_.find(name); found != teams_.end()) return found->second;
  v1::Team team;
  team.set_name(name);
  return team;
}

absl::Status TeamStore::Set(v1::Team team) {
  RETURN_IF_ERROR(CheckPlainName("the team's name", team.name()));
  RETURN_IF_ERROR(CheckRange("quota", team.quota(), 0, INT32_MAX));
  RETURN_IF_ERROR(CheckRange("max_priority", team.max_priority(), kLeastPriority, -kLeastPriority));
  for (const std::string& root : team.data_roots())
    RETURN_IF_ERROR(CheckPlainName("a data root's name", root));
  team.clear_busy_slots();
  RETURN_IF_ERROR(database_.Execute("REPLACE INTO teams VALUES (?, ?)",
                                    {team.name(), Blob{team.SerializeAsString()}}));
  teams_[team.name()].Swap(&team);
  return absl::OkStatus();
}

}  // namespace lockstep
