#include "client/command_line.h"

#include <map>

#include "CLI/CLI.hpp"
#include "client/backup.h"
#include "client/check_command.h"
#include "client/cluster_commands.h"
#include "client/commands.h"
#include "client/completion.h"
#include "client/doctor.h"
#include "client/export/export.h"
#include "client/fork_command.h"
#include "client/job/prepare_command.h"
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
    AddAccessFlags(app_, arguments_.access,
                   "The coordinator's HOST:PORT; without it, jobs run on this host");
    app_.add_option("--state-dir", arguments_.state_dir, "The folder that holds local jobs")
        ->envname("LOCKSTEP_STATE_DIR");
    app_.add_flag("--json", arguments_.json, "Print the result as JSON");
    AddStartingCommands();
    AddCheckCommand();
    AddJobCommands();
    AddWorkerCommands();
    AddAdminCommands();
    Add("version", VersionCommand, "Print the version");
    app_.add_subcommand("completion",
                        "Print a script that makes a shell complete commands and flags")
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

  // Adds a flag that may be repeated, and takes one value each time.
  static CLI::Option* AddRepeated(CLI::App* parser, const char* name,
                                  std::vector<std::string>& values, const char* help) {
    return parser->add_option(name, values, help)->allow_extra_args(false);
  }

  CLI::App* WithFile(CLI::App* parser) {
    parser->add_option("job", arguments_.job_file, "The job file, YAML or JSON")->required();
    AddRepeated(parser, "--set", arguments_.settings,
                "Replace a field of the job, as in a.b=value");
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

  CLI::Option* AddDtype(CLI::App* parser) {
    return parser
        ->add_option("--dtype", arguments_.dtype,
                     "The dtype of the exported floats; by default fp32, or fp64 for a job in fp64")
        ->check(CLI::IsMember(ExportDtypes()));
  }

  CLI::Option* AddMerge(CLI::App* parser) {
    return parser->add_flag(
        "--merge", arguments_.merge,
        "Write a LoRA job's whole model with the adapter merged in, instead of a PEFT folder");
  }

  CLI::Option* AddBest(CLI::App* parser) {
    return parser->add_flag(
        "--best", arguments_.best,
        "Write the checkpoint with the lowest validation loss; it needs checkpoint.keep_best");
  }

  CLI::App* WithName(CLI::App* parser) {
    const std::string& group = parser->get_parent()->get_name();
    const char* help = group == "workers" ? "The worker's name"
                       : group == "teams" ? "The team's name"
                                          : "The token's name";
    parser->add_option("name", arguments_.name, help)->required();
    return parser;
  }

  void AddStartingCommands() {
    CLI::App* run = WithFile(Add("run", RunCommand, "Submit a job and watch it"));
    CLI::App* submit =
        WithFile(Add("submit", SubmitCommand, "Queue a job on a coordinator and print its id"));
    CLI::App* resume =
        WithId(Add("resume", ResumeCommand,
                   "Continue or extend a job from its last checkpoint, and watch it"));
    CLI::App* fork = WithRun(
        WithId(Add("fork", ForkCommand,
                   "Start a new job from a checkpoint under changed settings, and watch it")));
    fork->add_option("--step", arguments_.step, "The checkpoint's step; by default the newest");
    AddRepeated(fork, "--set", arguments_.settings,
                "Replace a field of the run, as in a.b=value; steps is the new total");
    CLI::App* plan =
        WithFile(Add("plan", PlanCommand, "Check a job, and estimate its memory and traffic"));
    WithFile(Add("prepare", PrepareCommand,
                 "Tokenise a job's dataset and export its model's graph, for use in a data root"))
        ->add_option("--out", arguments_.folder, "The folder to write")
        ->required();
    resume->add_option(
        "--mesh", arguments_.mesh,
        "Continue on another mesh that fits the job's cut, as in replicate=2,shard=3");
    resume->add_option("--run", arguments_.run,
                       "In a comparison or a sweep, the run whose mesh changes");
    resume->add_option("--steps", arguments_.steps, "The new total number of steps");
    for (CLI::App* parser : {resume, fork}) {
      parser->add_flag("--allow-other-numerics", arguments_.allow_other_numerics,
                       "Allow other processors or libraries, on which the bits may differ");
      parser->add_flag("--allow-changed-data", arguments_.allow_changed_data,
                       "Go on although files in data roots have changed since the job read them");
    }
    for (CLI::App* parser : {run, resume, fork}) {
      CLI::Option* out = parser->add_option("--out", arguments_.folder,
                                            "The folder to write the weights and metrics.csv to");
      for (CLI::Option* option : {AddDtype(parser), AddMerge(parser), AddBest(parser)})
        option->needs(out);
    }
    for (CLI::App* parser : {run, submit})
      parser->add_option("--team", arguments_.team,
                         "The team that owns the job; by default the token's team");
    for (CLI::App* parser : {run, resume, fork, plan})
      AddRepeated(parser, "--data-root", arguments_.data_roots,
                  "NAME=DIR: lets a local job read DIR as root://NAME/");
  }

  void AddCheckCommand() {
    CLI::App* check =
        Add("check", CheckCommand, "Run a PyTorch training script for a few steps, and judge it");
    check->add_option("command", arguments_.command, "After --, the script's usual command")
        ->required();
    check->add_option("--steps", arguments_.steps, "The number of steps to judge; by default 8")
        ->check(CLI::Range(1, kMaxCheckSteps));
    check->add_option(
        "--job", arguments_.job_file,
        "A job file with the optimizer and the batch size that the script should have");
    check->add_option("--report", arguments_.file, "Also write a report, as one HTML page");
    check->add_option("--dir", arguments_.folder,
                      "A folder for temporary files, which all of the script's hosts must share");
    AddDurationFlag(*check, "--timeout", arguments_.duration,
                    "The time limit of each step, and of the script's start; by default 30m");
  }

  void AddJobCommands() {
    WithId(Add("status", StatusCommand, "Show a job"));
    WithId(Add("watch", WatchCommand, "Follow a job to its end"));
    CLI::App* list = Add("list", ListCommand, "List the jobs, newest first");
    AddRepeated(list, "--state", arguments_.states,
                "Only jobs in these states, as in queued,running")
        ->delimiter(',');
    list->add_option("--team", arguments_.team, "Only this team's jobs");
    AddRepeated(list, "--label", arguments_.labels,
                "Only jobs with the label key=value; it may be repeated");
    WithId(Add("logs", LogsCommand, "Print what a job's ranks wrote"))
        ->add_flag("-f,--follow", arguments_.follow, "Keep printing until the job ends");
    WithId(Add("events", EventsCommand, "Tell what happened to a job, attempt by attempt"));
    WithRun(WithId(Add("checkpoints", CheckpointsCommand, "List a run's checkpoints")));
    CLI::App* metrics =
        WithRun(WithId(Add("metrics", MetricsCommand, "Print a run's metrics as CSV")));
    CLI::Option* board = metrics->add_option(
        "--tensorboard", arguments_.folder,
        "Write TensorBoard event files into this folder instead; by default for all runs");
    metrics
        ->add_flag("-f,--follow", arguments_.follow, "Keep writing event files until the job ends")
        ->needs(board);
    WithRun(WithId(Add("memory", MemoryCommand, "Show a run's memory layer by layer")))
        ->add_option("--stage", arguments_.stage, "The pipeline stage; by default 0");
    WithRun(
        WithId(Add("profile", ProfileCommand, "Write the timeline of a run's ranks for Perfetto")))
        ->add_option("-o,--out", arguments_.file, "The file; by default ID.json");
    WithId(Add("report", ReportCommand, "Write a job's report as one HTML page"))
        ->add_option("-o,--out", arguments_.file,
                     "The file; by default standard output, or ID.html from a terminal");
    WithId(Add("cancel", CancelCommand, "Stop a job, and wait until its ranks are gone"));
    WithId(Add("delete", DeleteCommand, "Remove a finished job and its files"));
    CLI::App* exporter = WithRun(WithId(Add("export", ExportCommand, "Write a run's weights")));
    exporter->add_option("dir", arguments_.folder, "The folder to write")->required();
    CLI::Option* step = exporter->add_option("--step", arguments_.step,
                                             "The checkpoint's step; by default the newest");
    AddBest(exporter)->excludes(step);
    AddMerge(exporter);
    exporter
        ->add_option(
            "--format", arguments_.format,
            "consolidated (the default) writes whole tensors together, sliced writes a file for "
            "each, and sharded writes the ranks' own shards")
        ->check(CLI::IsMember({"consolidated", "sliced", "sharded"}));
    AddDtype(exporter);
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
    WithName(Add("cordon", CordonCommand,
                 "Give a worker no new runs, and let its current ones finish", workers));
    WithName(Add("drain", DrainCommand, "Give a worker no new runs, and move its current ones away",
                 workers));
    WithName(Add("uncordon", UncordonCommand,
                 "End a worker's cordon or drain, and its slots' quarantine", workers));
    WithName(
        Add("remove", RemoveWorkerCommand, "Drain a worker, have it exit, and forget it", workers));
    AddDurationFlag(*Add("doctor", DoctorCommand,
                         "Check the driver, NCCL, the disks and that ranks reach one another"),
                    "--timeout", arguments_.duration,
                    "The time limit of the test job; by default 1m");
  }

  void AddAdminCommands() {
    CLI::App* tokens = Add("token", TokensCommand, "List, make and revoke tokens");
    Add("list", TokensCommand, "List the tokens", tokens);
    CLI::App* create =
        Add("create", CreateTokenCommand, "Make a token and print its secret", tokens);
    create->add_option("name,--name", arguments_.name, "The token's name; by default a random one");
    create->add_option("--role", arguments_.role, "What the token allows")
        ->required()
        ->check(CLI::IsMember({"admin", "member", "viewer", "worker"}, CLI::ignore_case));
    create->add_option("--team", arguments_.team,
                       "The token's team. A member needs one; a viewer without one sees all teams");
    AddDurationFlag(*create, "--expires", arguments_.duration,
                    "The token's lifetime, as in 90d; by default it never expires");
    WithName(Add("revoke", RevokeTokenCommand, "Revoke a token at once", tokens));

    CLI::App* teams = Add("teams", TeamsCommand, "List the teams' settings and busy slots");
    CLI::App* set = WithName(Add("set", SetTeamCommand, "Change a team's settings", teams));
    set->add_option("--quota", arguments_.quota,
                    "The most slots that the team's jobs may hold at once");
    set->add_option("--max-priority", arguments_.max_priority,
                    "The highest priority that the team's members may give a job");
    AddRepeated(set, "--data-roots", arguments_.data_roots,
                "All data roots that the team's jobs may read, as in a,b")
        ->delimiter(',');
    set->add_flag("--reset", arguments_.reset,
                  "Clear the settings that this command does not give");

    CLI::App* gc = Add("gc", GcCommand, "Remove old jobs, and the files that no job names");
    AddDurationFlag(*gc, "--older-than", arguments_.duration,
                    "Remove jobs that ended at least this long ago, as in 30d; by default the "
                    "coordinator's --retention");
    gc->add_flag("--dry-run", arguments_.dry_run, "Only say what would be removed");
    Add("backup", BackupCommand, "Copy all jobs, tokens and files while the coordinator runs")
        ->add_option("dir", arguments_.folder, "A new or empty folder for the backup")
        ->required();
    CLI::App* restore =
        Add("restore", RestoreCommand, "Make a coordinator's state folder from a backup");
    restore->add_option("backup", arguments_.folder, "The backup's folder")->required();
    restore
        ->add_option("state", arguments_.target,
                     "A new or empty folder, to become the coordinator's --state-dir")
        ->required();
  }

  CLI::App app_{"Trains a model with the same result on any number of devices, and compares runs.",
                "lockstep"};
  Arguments arguments_;
  std::string shell_;
  std::map<CLI::App*, Command*> commands_;
};

}  // namespace

int RunClient(int argc, char** argv) { return CommandLine().Run(argc, argv); }

}  // namespace lockstep
