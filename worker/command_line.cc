#include "worker/command_line.h"

#include "CLI/CLI.hpp"
#include "common/daemon/daemon.h"
#include "common/net/flags.h"
#include "common/version.h"
#include "worker/server.h"

namespace lockstep {

int RunWorker(int argc, char** argv) {
  CLI::App app("Lockstep's worker: runs a rank on each of its slots for a coordinator.");
  app.set_version_flag("--version", kVersion);
  WorkerOptions options;
  AddAccessFlags(app, options.access, "The coordinator's HOST:PORT or unix:PATH")->required();
  app.add_option("--state-dir", options.state_dir,
                 "The folder for cached inputs, and for checkpoint shards in transit")
      ->required();
  app.add_option("--slots", options.slots,
                 "How many ranks to run at once; by default one per GPU, or 1 on CPU")
      ->check(CLI::PositiveNumber);
  app.add_option("--device", options.device,
                 "Where ranks compute; by default cuda if a GPU is visible")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--name", options.name,
                 "The worker's name; by default made from the host name and --state-dir");
  app.add_option("--address", options.address,
                 "The IP address at which other workers' ranks reach this host; by default the one "
                 "that the coordinator sees");
  app.add_option("--interface", options.interface,
                 "The network interface that ranks use, for Gloo and NCCL")
      ->excludes("--address");
  app.add_option("--data-root", options.data_roots,
                 "NAME=DIR: lets jobs read DIR as root://NAME/; it may be repeated");
  app.add_option("--cache-dir", options.cache_dir,
                 "The folder for cached inputs and tokens; by default within --state-dir");
  app.add_option("--stored-files", options.stored_files,
                 "The coordinator's folder `files`, to read uploads there and not copy them")
      ->check(CLI::ExistingDirectory);
  app.add_option(
         "--cache-size", options.cache_bytes,
         "The size beyond which the least recently used inputs are evicted; by default 100GB")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::NonNegativeNumber);
  app.add_option("--http", options.http,
                 "The HOST:PORT at which to serve /healthz, /readyz and /metrics");
  auto log_format = LogFormat::kText;
  AddLogFlag(app, log_format);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return RunDaemon(log_format, [&] { return ServeWorker(options); });
}

}  // namespace lockstep
