#include "CLI/CLI.hpp"
#include "common/daemon.h"
#include "common/version.h"
#include "coordinator/server.h"

int main(int argc, char** argv) {
  CLI::App app("Lockstep's coordinator: keeps the jobs and places them on workers.");
  app.set_version_flag("--version", lockstep::kVersion);
  lockstep::CoordinatorOptions options;
  app.add_option("--listen", options.listen, "HOST:PORT or unix:PATH; port 0 picks a free one")
      ->required();
  app.add_option("--state-dir", options.state_dir, "Holds the job database and the files")
      ->required();
  app.add_option("--checkpoint-dir", options.checkpoint_dir,
                 "Storage that every worker has under this path; ranks write checkpoints there")
      ->check(CLI::ExistingDirectory);
  app.add_option("--lease", options.lease_seconds,
                 "The seconds of silence after which a worker is given up; 10 by default")
      ->check(CLI::Range(1.0, 3600.0));
  app.add_option("--users-file", options.users_file,
                 "Stop once no process holds a lock on this file, as `lockstep` does locally");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return lockstep::RunDaemon([&] { return lockstep::ServeCoordinator(options); });
}
