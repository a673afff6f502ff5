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

// A connection to the coordinator that the flags name, or else to a local one.
struct Service {
  std::unique_ptr<LocalCluster> local;
  std::unique_ptr<Connection> connection;

  Connection* operator->() const { return connection.get(); }

  // With a local coordinator, starts a worker that has slots for the largest of `runs`, and does
  // not wait for it. With a remote one, it only checks the flags.
  absl::Status StartWorker(std::span<const v1::JobSpec> runs, const Arguments& arguments) const;
  // Waits for the local worker and returns its name, to which a local job is confined. The name is
  // empty with a remote coordinator.
  absl::StatusOr<std::string> OwnWorker() const;
};

// The folder of local jobs: --state-dir, or its default.
absl::StatusOr<Path> StateFolder(const Arguments& arguments);
absl::StatusOr<Service> Connect(const Arguments& arguments);

// Prints a command's result as text, or with --json as JSON.
template <typename Resource>
ExitCode Print(const Arguments& arguments, const Resource& resource,
               std::string (*as_text)(const Resource&)) {
  std::cout << (arguments.json ? JsonText(resource) : as_text(resource)) << std::flush;
  return ExitCode::kDone;
}

// Ends a command that has no result. With --json it prints an empty object.
inline ExitCode PrintNothing(const Arguments& arguments) {
  if (arguments.json) std::cout << "{}\n";
  return ExitCode::kDone;
}

}  // namespace lockstep
