#pragma once

#include <map>
#include <string>

#include "coordinator/store/shared_database.h"
#include "lockstep/v1/admin_service.pb.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The settings of the teams that have any. Not thread-safe.
class Teams {
 public:
  // `database` must outlive this object.
  explicit Teams(SharedDatabase& database) : database_(database) {}
  absl::Status Load();

  const std::map<std::string, v1::Team>& all() const { return teams_; }
  // Any name has a team.
  v1::Team Named(const std::string& name) const;
  absl::Status Set(v1::Team team);

 private:
  SharedDatabase& database_;
  std::map<std::string, v1::Team> teams_;
};

// PermissionDenied if a run asks for a priority or a data root that the team's members lack.
absl::Status CheckAllowance(const v1::Team& team, const v1::JobSpec& run);

}  // namespace lockstep
