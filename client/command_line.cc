#include "client/command_line.h"

#include <map>

#include "CLI/CLI.hpp"
#include "client/backup.h"
#include "client/cluster_commands.h"
#include "client/commands.h"
#include "client/completion.h"
#include "client/doctor.h"
#include "common/net/flags.h"
#include "common/version.h"

namespace lockstep {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", kVersion);
    app_.require_subcommand(0, 1)->fallthrough();
    app_.footer(
        "Exit codes: 0 done, 1 the runs differ, 2 bad job or usage, 3 failed, cancelled or "
        "unreachable.");
    AddAccessFlags(app_, arguments_.access, "HOST:PORT; without it, jobs are local");
    app_.add_option("--state-dir", arguments_.state_dir, "Holds local jobs")
        ->envname("LOCKSTEP_STATE_DIR");
    app_.add_flag("--json", arguments_.json, "Print the resource as JSON");
    AddStartingCommands();
    AddJobCommands();
    AddWorkerCommands();
    AddAdminCommands();
    Add("version", VersionCommand, "Print the version");
    app_.add_subcommand("completion", "Print what a shell needs to complete commands and flags")
        ->add_option("shell", shell_, "bash, zsh or fish")
        ->required()
        ->check(CLI::IsMember({"bash", "zsh", "fish", "words"}).description(""));
  }

  int Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : static_cast<int>(ExitCode::kBadInput);
    }
    ForgetAccessVariables();
    if (!shell_.empty()) {
      const char* line = std::getenv("COMP_LINE");
      const char* point = std::getenv("COMP_POINT");
      const std::string typed =
          std::string(line == nullptr ? "" : line)
              .substr(0, point == nullptr ? std::string::npos : std::strtoul(point, nullptr, 10));
      std::cout << (shell_ == "words" ? Completions(app_, typed) : CompletionScript(shell_));
      return 0;
    }
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return static_cast<int>(ExitCode::kBadInput);
    }
    CLI::App* chosen = &app_;
    while (!chosen->get_subcommands().empty()) chosen = chosen->get_subcommands()[0];
    return Execute(*commands_.at(chosen), arguments_);
  }

 private:
  CLI::App* Add(const char* name, Command& command, const char* help, CLI::App* parent = nullptr) {
    CLI::App* parser = (parent == nullptr ? &app_ : parent)->add_subcommand(name, help);
    commands_[parser] = command;
    return parser;
  }

  // One value each time that the flag is given.
  static CLI::Option* AddRepeated(CLI::App* parser, const char* name,
                                  std::vector<std::string>& values, const char* help) {
    return parser->add_option(name, values, help)->allow_extra_args(false);
  }

  CLI::App* WithFile(CLI::App* parser) {
    parser->add_option("job", arguments_.job_file, "The job file, YAML or JSON")->required();
    AddRepeated(parser, "--set", arguments_.settings, "Replace a field, as in a.b=value");
    return parser;
  }

  CLI::App* WithId(CLI::App* parser) {
    parser->add_option("id", arguments_.id, "The job's id")->required();
    return parser;
  }

  CLI::App* WithRun(CLI::App* parser) {
    parser->add_option("--run", arguments_.run, "The run's name; by default the first");
    return parser;
  }

  CLI::App* WithName(CLI::App* parser) {
    parser->add_option("name", arguments_.name, "Its name")->required();
    return parser;
  }

  void AddStartingCommands() {
    CLI::App* run = WithFile(Add("run", RunCommand, "Submit a job and watch it"));
    CLI::App* submit =
        WithFile(Add("submit", SubmitCommand, "Queue a job on a coordinator and print its id"));
    CLI::App* resume =
        WithId(Add("resume", ResumeCommand,
                   "Continue or extend a job from its last checkpoint, and watch it"));
    CLI::App* plan =
        WithFile(Add("plan", PlanCommand, "Check a job, and estimate its memory and traffic"));
    resume->add_option("--mesh", arguments_.mesh,
                       "Any mesh that fits the cut, as in replicate=2,shard=3");
    resume->add_option("--run", arguments_.run, "In a comparison, the run whose mesh changes");
    resume->add_option("--steps", arguments_.steps, "The new total of steps");
    resume->add_flag("--allow-other-numerics", arguments_.allow_other_numerics,
                     "Go on with other processors or libraries, where the bits may differ");
    for (CLI::App* parser : {run, resume})
      parser->add_option("--out", arguments_.folder, "Write the weights and metrics.csv here");
    for (CLI::App* parser : {run, submit})
      parser->add_option("--team", arguments_.team, "Whose job it is; by default the token's team");
    for (CLI::App* parser : {run, resume, plan})
      AddRepeated(parser, "--data-root", arguments_.data_roots, "NAME=DIR, for a local job");
  }

  void AddJobCommands() {
    WithId(Add("status", StatusCommand, "Show a job"));
    WithId(Add("watch", WatchCommand, "Follow a job to its end"));
    CLI::App* list = Add("list", ListCommand, "List the jobs, newest first");
    AddRepeated(list, "--state", arguments_.states, "Only these, as in queued,running")
        ->delimiter(',');
    list->add_option("--team", arguments_.team, "Only this team's");
    AddRepeated(list, "--label", arguments_.labels,
                "Only those with key=value; it may be repeated");
    WithId(Add("logs", LogsCommand, "Print what a job's ranks wrote"))
        ->add_flag("-f,--follow", arguments_.follow, "Go on until the job ends");
    WithId(Add("events", EventsCommand, "Tell what happened to a job, attempt by attempt"));
    WithRun(WithId(Add("checkpoints", CheckpointsCommand, "List a run's checkpoints")));
    WithRun(WithId(Add("metrics", MetricsCommand, "Print a run's metrics as CSV")))
        ->add_option("--tensorboard", arguments_.folder,
                     "Write event files into this folder instead, by default of all runs");
    WithRun(WithId(Add("memory", MemoryCommand, "Show a run's memory layer by layer")))
        ->add_option("--stage", arguments_.stage, "The pipeline's stage; by default 0");
    WithRun(WithId(Add("profile", ProfileCommand, "Write the trace of a run's ranks for Perfetto")))
        ->add_option("-o,--out", arguments_.file, "The file; by default ID.json");
    WithId(Add("report", ReportCommand, "Write a job's report as one HTML page"))
        ->add_option("-o,--out", arguments_.file,
                     "The file; by default standard output, or ID.html from a terminal");
    WithId(Add("cancel", CancelCommand, "Stop a job, and wait until its ranks are gone"));
    WithId(Add("delete", DeleteCommand, "Remove a finished job and its files"));
    CLI::App* exporter = WithRun(WithId(Add("export", ExportCommand, "Write a run's weights")));
    exporter->add_option("dir", arguments_.folder, "The folder to write")->required();
    exporter->add_option("--step", arguments_.step, "The checkpoint's step; by default the newest");
    exporter
        ->add_option(
            "--format", arguments_.format,
            "Whole tensors in one file (the default), in a file each, or the ranks' shards")
        ->check(CLI::IsMember({"consolidated", "sliced", "sharded"}));
    AddRepeated(exporter, "--exclude", arguments_.exclude,
                "Leave out the tensors that match a glob");
    exporter
        ->add_option(
            "--max-shard-size", arguments_.max_shard_size,
            "Split the weights into files of this size; by default 5GB for a Hugging Face model")
        ->transform(CLI::AsSizeValue(true))
        ->check(CLI::PositiveNumber);
  }

  void AddWorkerCommands() {
    CLI::App* workers = Add("workers", WorkersCommand, "List the connected workers");
    WithName(
        Add("cordon", CordonCommand, "Let a worker's runs finish, and give it no more", workers));
    WithName(Add("drain", DrainCommand, "Move a worker's runs away, and give it no more", workers));
    WithName(Add("uncordon", UncordonCommand,
                 "End a worker's cordon or drain, and its slots' quarantine", workers));
    WithName(
        Add("remove", RemoveWorkerCommand, "Drain a worker, have it exit, and forget it", workers));
    AddDurationFlag(*Add("doctor", DoctorCommand,
                         "Check the driver, NCCL, the disks and that ranks reach one another"),
                    "--timeout", arguments_.duration, "For the ranks' two steps; 1m by default");
  }

  void AddAdminCommands() {
    CLI::App* tokens = Add("token", TokensCommand, "List, make and revoke tokens");
    Add("list", TokensCommand, "List the tokens", tokens);
    CLI::App* create =
        Add("create", CreateTokenCommand, "Make a token and print its secret", tokens);
    create->add_option("name,--name", arguments_.name, "Whose it is; by default a random name");
    create->add_option("--role", arguments_.role, "What it allows")
        ->required()
        ->check(CLI::IsMember({"admin", "member", "viewer", "worker"}, CLI::ignore_case));
    create->add_option("--team", arguments_.team, "A member's; a viewer without one sees all");
    AddDurationFlag(*create, "--expires", arguments_.duration,
                    "After so long, as in 90d; by default never");
    WithName(Add("revoke", RevokeTokenCommand, "End a token at once", tokens));

    CLI::App* teams = Add("teams", TeamsCommand, "List the teams' settings and busy slots");
    CLI::App* set = WithName(Add("set", SetTeamCommand, "Change a team's settings", teams));
    set->add_option("--quota", arguments_.quota, "The most slots that its jobs hold at once");
    set->add_option("--max-priority", arguments_.max_priority,
                    "The highest that its members may give");
    AddRepeated(set, "--data-roots", arguments_.data_roots, "All that its jobs may read, as in a,b")
        ->delimiter(',');
    set->add_flag("--reset", arguments_.reset, "Drop the settings that are not given");

    CLI::App* gc = Add("gc", GcCommand, "Remove old jobs, and the files that no job names");
    AddDurationFlag(
        *gc, "--older-than", arguments_.duration,
        "Jobs that ended so long ago, as in 30d; by default the coordinator's --retention");
    gc->add_flag("--dry-run", arguments_.dry_run, "Only say what would go");
    Add("backup", BackupCommand, "Copy all jobs, tokens and files while the coordinator runs")
        ->add_option("dir", arguments_.folder, "A new folder")
        ->required();
    CLI::App* restore =
        Add("restore", RestoreCommand, "Make a coordinator's state folder from a backup");
    restore->add_option("backup", arguments_.folder, "The backup's folder")->required();
    restore
        ->add_option("state", arguments_.target, "A new folder, for the coordinator's --state-dir")
        ->required();
  }

  CLI::App app_{"Trains on any mesh with the same bits, and compares runs.", "lockstep"};
  Arguments arguments_;
  std::string shell_;
  std::map<CLI::App*, Command*> commands_;
};

}  // namespace

int RunClient(int argc, char** argv) { return CommandLine().Run(argc, argv); }

}  // namespace lockstep
