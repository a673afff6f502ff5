#include "CLI/CLI.hpp"
#include "common/daemon/daemon.h"
#include "common/net/flags.h"
#include "common/version.h"
#include "coordinator/api/server.h"

int main(int argc, char** argv) {
  CLI::App app("Lockstep's coordinator: keeps the jobs and places them on workers.");
  app.set_version_flag("--version", lockstep::kVersion);
  lockstep::CoordinatorOptions options;
  app.add_option("--listen", options.listen, "HOST:PORT or unix:PATH; port 0 picks a free one")
      ->required();
  app.add_option("--state-dir", options.state_dir, "Holds the job database and the files")
      ->required();
  app.add_option("--http", options.http,
                 "HOST:PORT for the read-only pages, /healthz, /readyz and /metrics");
  CLI::Option* cert =
      app.add_option("--tls-cert", options.tls_cert,
                     "The certificate chain in PEM form; read again when it changes");
  cert->needs(
      app.add_option("--tls-key", options.tls_key,
                     "The certificate's private key in PEM form; read again when it changes")
          ->needs(cert));
  app.add_option(
      "--admin-token-file", options.admin_token_file,
      "Ask all callers for tokens. This file holds an admin's token, and is made if missing");
  app.add_option("--worker-token-file", options.worker_token_file,
                 "A file that holds the workers' token, and is made if missing")
      ->needs("--admin-token-file");
  app.add_flag("--insecure", options.insecure, "Listen beyond this host without TLS or tokens");
  app.add_option("--max-call-rate", options.calls_per_second,
                 "The most calls a second for each token except the workers'; 500 by default")
      ->check(CLI::Range(1.0, 1e9))
      ->needs("--admin-token-file");
  app.add_option("--max-upload-size", options.max_upload_bytes,
                 "The size of the largest file that may be uploaded; 1TB by default")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::PositiveNumber);
  lockstep::AddDurationFlag(app, "--retention", options.retention,
                            "Delete jobs this long after their end, as in 30d; by default never");
  lockstep::AddDurationFlag(app, "--upload-grace", options.upload_grace,
                            "How long to keep an uploaded file that no job names; 24h by default");
  auto log_format = lockstep::LogFormat::kText;
  lockstep::AddLogFlag(app, log_format);
  app.add_option("--checkpoint-dir", options.checkpoint_dir,
                 "Storage that every worker has under this path; ranks write checkpoints there")
      ->check(CLI::ExistingDirectory);
  app.add_option("--storage", options.storage,
                 "s3://BUCKET/PREFIX, for inputs and checkpoints; AWS's usual variables give the "
                 "credentials, the region and the endpoint")
      ->excludes("--checkpoint-dir");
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
  return lockstep::RunDaemon(log_format, [&] { return lockstep::ServeCoordinator(options); });
}
