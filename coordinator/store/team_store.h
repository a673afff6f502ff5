#pragma once

#include <map>
#include <string>

#include "coordinator/store/shared_database.h"
#include "lockstep/v1/admin_service.pb.h"

namespace lockstep {

// Stores the teams' settings, and keeps a copy in memory. Not thread-safe.
class TeamStore {
 public:
  // `database` must outlive the store.
  explicit TeamStore(SharedDatabase& database) : database_(database) {}
  // Reads the stored settings. Call it before any other method.
  absl::Status Load();

  // The teams that have settings, by name.
  const std::map<std::string, v1::Team>& all() const { return teams_; }
  // Teams need not be created, so an unknown name gives a team with the default settings.
  v1::Team Get(const std::string& name) const;
  // Checks a team's settings, and stores them in place of its earlier ones.
  absl::Status Set(v1::Team team);

 private:
  SharedDatabase& database_;
  std::map<std::string, v1::Team> teams_;
};

}  // namespace lockstep
