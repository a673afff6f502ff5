#include "CLI/CLI.hpp"
#include "common/daemon.h"
#include "common/version.h"
#include "worker/server.h"

int main(int argc, char** argv) {
  CLI::App app("Lockstep's worker: runs a rank on each of its slots for a coordinator.");
  app.set_version_flag("--version", lockstep::kVersion);
  lockstep::WorkerOptions options;
  app.add_option("--coordinator", options.coordinator, "HOST:PORT or unix:PATH")->required();
  app.add_option("--state-dir", options.state_dir, "Holds inputs and shards on their way")
      ->required();
  app.add_option("--slots", options.slots, "Ranks at once; by default one per GPU, or 1 on CPU")
      ->check(CLI::PositiveNumber);
  app.add_option("--device", options.device, "By default cuda if a GPU is visible")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--name", options.name, "By default made from the host name and --state-dir");
  app.add_option("--address", options.address,
                 "The IP address at which other workers' ranks reach this host; by default the one "
                 "that the coordinator sees");
  app.add_option("--cache-dir", options.cache_dir, "Holds inputs; by default in --state-dir");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return lockstep::RunDaemon([&] { return lockstep::ServeWorker(options); });
}
