#pragma once

#include <iostream>
#include <memory>
#include <span>
#include <string>

#include "client/arguments.h"
#include "client/connection.h"
#include "client/local_cluster.h"
#include "display/format.h"

namespace lockstep {

// The coordinator that was named, or else the local one.
struct Service {
  std::unique_ptr<LocalCluster> local;
  std::unique_ptr<Connection> connection;

  Connection* operator->() const { return connection.get(); }

  // For the local one: starts a worker with room for the largest of `runs`, and does not wait for
  // it.
  absl::Status StartWorker(std::span<const v1::JobSpec> runs, const Arguments& arguments) const;
  // The name of the worker to which a job is confined: that one, or none.
  absl::StatusOr<std::string> OwnWorker() const;
};

absl::StatusOr<Path> StateFolder(const Arguments& arguments);
absl::StatusOr<Service> Connect(const Arguments& arguments);

template <typename Resource>
ExitCode Print(const Arguments& arguments, const Resource& resource,
               std::string (*as_text)(const Resource&)) {
  std::cout << (arguments.json ? JsonText(resource) : as_text(resource)) << std::flush;
  return ExitCode::kDone;
}

// For a command that has no result.
inline ExitCode PrintNothing(const Arguments& arguments) {
  if (arguments.json) std::cout << "{}\n";
  return ExitCode::kDone;
}

}  // namespace lockstep
