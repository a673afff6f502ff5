#include <map>

#include "CLI/CLI.hpp"
#include "client/commands.h"
#include "common/version.h"

int main(int argc, char** argv) {
  using namespace lockstep;  // NOLINT(google-build-using-namespace)

  CLI::App app("Trains on any mesh with the same bits, and compares runs.", "lockstep");
  app.set_version_flag("--version", kVersion);
  app.require_subcommand(0, 1)->fallthrough();
  app.footer(
      "Exit codes: 0 done, 1 the runs differ, 2 bad job or usage, 3 failed, cancelled or "
      "unreachable.");
  Arguments arguments;
  app.add_option("--coordinator", arguments.coordinator, "HOST:PORT; without it, jobs are local")
      ->envname("LOCKSTEP_COORDINATOR");
  app.add_option("--state-dir", arguments.state_dir, "Holds local jobs")
      ->envname("LOCKSTEP_STATE_DIR");
  app.add_flag("--json", arguments.json, "Print the resource as JSON");

  std::map<CLI::App*, Command*> commands;
  const auto add = [&](const char* name, Command& command, const char* help) {
    CLI::App* parser = app.add_subcommand(name, help);
    commands[parser] = command;
    return parser;
  };
  const auto with_file = [&](CLI::App* parser) {
    parser->add_option("job", arguments.job_file, "The job file, YAML or JSON")->required();
    parser->add_option("--set", arguments.settings, "Replace a field, as in a.b=value")
        ->allow_extra_args(false);
    return parser;
  };
  const auto with_id = [&](CLI::App* parser) {
    parser->add_option("id", arguments.id, "The job's id")->required();
    return parser;
  };
  const auto with_run = [&](CLI::App* parser) {
    parser->add_option("--run", arguments.run, "The run's name; by default the first");
    return parser;
  };

  with_file(add("run", RunCommand, "Submit a job and watch it"))
      ->add_option("--out", arguments.folder, "Write the weights and metrics.csv here");
  with_file(add("submit", SubmitCommand, "Queue a job on a coordinator and print its id"));
  CLI::App* resume = with_id(add(
      "resume", ResumeCommand, "Continue or extend a job from its last checkpoint, and watch it"));
  resume->add_option("--mesh", arguments.mesh,
                     "Any mesh that fits the cut, as in replicate=2,shard=3");
  resume->add_option("--run", arguments.run, "In a comparison, the run whose mesh changes");
  resume->add_option("--steps", arguments.steps, "The new total of steps");
  resume->add_option("--out", arguments.folder, "Write the weights and metrics.csv here");
  resume->add_flag("--allow-other-numerics", arguments.allow_other_numerics,
                   "Go on with other processors or libraries, where the bits may differ");
  with_file(add("plan", PlanCommand, "Check a job, and estimate its memory and traffic"));
  with_id(add("status", StatusCommand, "Show a job"));
  with_id(add("watch", WatchCommand, "Follow a job to its end"));
  add("list", ListCommand, "List the jobs, newest first");
  with_id(add("logs", LogsCommand, "Print what a job's ranks wrote"))
      ->add_flag("-f,--follow", arguments.follow, "Go on until the job ends");
  with_id(add("events", EventsCommand, "Tell what happened to a job, attempt by attempt"));
  with_run(with_id(add("checkpoints", CheckpointsCommand, "List a run's checkpoints")));
  with_run(with_id(add("metrics", MetricsCommand, "Print a run's metrics as CSV")));
  with_run(with_id(add("memory", MemoryCommand, "Show a run's memory layer by layer")))
      ->add_option("--stage", arguments.stage, "The pipeline's stage; by default 0");
  with_id(add("report", ReportCommand, "Write a job's report as one HTML page"))
      ->add_option("-o,--out", arguments.file,
                   "The file; by default standard output, or ID.html from a terminal");
  with_id(add("cancel", CancelCommand, "Stop a job, and wait until its ranks are gone"));
  with_id(add("delete", DeleteCommand, "Remove a finished job and its files"));
  CLI::App* exporter = with_run(with_id(add("export", ExportCommand, "Write a run's weights")));
  exporter->add_option("dir", arguments.folder, "The folder to write")->required();
  exporter->add_option("--step", arguments.step, "The checkpoint's step; by default the newest");
  exporter
      ->add_option("--format", arguments.format,
                   "Whole tensors in one file (the default), in a file each, or the ranks' shards")
      ->check(CLI::IsMember({"consolidated", "sliced", "sharded"}));
  exporter->add_option("--exclude", arguments.exclude, "Leave out the tensors that match a glob")
      ->allow_extra_args(false);
  exporter
      ->add_option(
          "--max-shard-size", arguments.max_shard_size,
          "Split the weights into files of this size; by default 5GB for a Hugging Face model")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::PositiveNumber);
  CLI::App* workers = add("workers", WorkersCommand, "List the connected workers");
  const auto add_to_workers = [&](const char* name, Command& command, const char* help) {
    CLI::App* parser = workers->add_subcommand(name, help);
    parser->add_option("name", arguments.worker, "The worker's name")->required();
    commands[parser] = command;
  };
  add_to_workers("drain", DrainCommand, "Move a worker's runs away, and give it no more");
  add_to_workers("uncordon", UncordonCommand, "End a worker's drain, and its slots' quarantine");
  add("version", VersionCommand, "Print the version");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : static_cast<int>(ExitCode::kBadInput);
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return static_cast<int>(ExitCode::kBadInput);
  }
  CLI::App* chosen = &app;
  while (!chosen->get_subcommands().empty()) chosen = chosen->get_subcommands()[0];
  return Execute(*commands.at(chosen), arguments);
}
