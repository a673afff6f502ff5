#include "client/service.h"

#include <cstdlib>
#include <set>

#include "absl/strings/match.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {

absl::Status Service::StartWorker(std::span<const v1::JobSpec> runs,
                                  const Arguments& arguments) const {
  if (!local) {
    if (arguments.data_roots.empty()) return absl::OkStatus();
    return BadInput("--data-root is for local jobs; a cluster's roots are given to its workers");
  }
  int slots = 1;
  std::set<v1::Device> devices;
  for (const v1::JobSpec& run : runs) {
    slots = std::max(slots, RankCount(run.mesh()));
    if (run.device() != v1::DEVICE_UNSPECIFIED) devices.insert(run.device());
    for (const std::string& root : DataRoots(run)) {
      const auto gives = [&](const std::string& flag) { return flag.starts_with(root + "="); };
      if (std::ranges::none_of(arguments.data_roots, gives))
        return BadInput("the job reads root://", root, "; give --data-root ", root, "=DIR");
    }
  }
  constexpr int kMaxLocalRanks = 64;
  if (slots > kMaxLocalRanks) {
    return BadInput("mesh: a local job has at most ", kMaxLocalRanks, " ranks, and this one has ",
                    slots, "; submit it to a coordinator");
  }
  if (devices.size() > 1) {
    return BadInput(
        "device: a local job runs on one kind; to compare cpu with cuda, submit it to "
        "a coordinator that has a worker of each");
  }
  return local->StartWorker(slots, devices.empty() ? v1::DEVICE_UNSPECIFIED : *devices.begin(),
                            arguments.data_roots);
}

absl::StatusOr<std::string> Service::OwnWorker() const {
  return local ? local->AwaitWorker(*connection) : std::string();
}

absl::StatusOr<Path> StateFolder(const Arguments& arguments) {
  if (!arguments.state_dir.empty()) return arguments.state_dir;
  for (const auto& [variable, below] :
       {std::pair{"XDG_STATE_HOME", "lockstep"}, {"HOME", ".local/state/lockstep"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return Path(value) / below;
  }
  return BadInput("HOME is not set; give --state-dir for local jobs");
}

absl::StatusOr<Service> Connect(const Arguments& arguments) {
  Service service;
  Access access = arguments.access;
  if (access.coordinator.empty()) {
    ASSIGN_OR_RETURN(const Path folder, StateFolder(arguments));
    ASSIGN_OR_RETURN(service.local, LocalCluster::Join(folder));
    access = {};
    access.coordinator = service.local->address();
  } else if (absl::StrContains(access.coordinator, "://")) {
    return BadInput("the coordinator's address is ", access.coordinator, "; give HOST:PORT");
  }
  ASSIGN_OR_RETURN(service.connection, Connection::Open(access));
  return service;
}

}  // namespace lockstep
