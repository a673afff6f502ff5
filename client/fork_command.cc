#include "client/fork_command.h"

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "client/job/job_file.h"
#include "client/signal_catcher.h"
#include "client/watching.h"
#include "common/errors.h"
#include "common/formats/model_folder.h"
#include "common/spec/fork_spec.h"
#include "common/spec/job_state.h"
#include "common/spec/names.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {
namespace {

bool HasInput(const v1::Job& job, const std::string& path) {
  return std::ranges::count(job.inputs(), path, &v1::InputFile::path) > 0;
}

// Downloads the config and the tokenizer that the parent has in its input `path`.
absl::Status FetchTokenizerOfParent(Connection& connection, const v1::Job& parent,
                                    const std::string& path, const Path& folder) {
  for (const v1::InputFile& input : parent.inputs()) {
    const Path place = input.path();
    const bool is_template = place.parent_path() == Path(path) / kTemplateFolder;
    const Path name = is_template ? kTemplateFolder / place.filename() : Path(input.member());
    if ((!is_template && input.path() != path) ||
        (name != kConfigFile && !IsCompanion(name.string())))
      continue;
    RETURN_IF_ERROR(MakeFolder((folder / name).parent_path()));
    ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder / name));
    v1::LocateFileRequest source;
    source.set_digest(input.digest());
    source.set_team(parent.team());
    RETURN_IF_ERROR(
        connection.Download(source, [&](std::string_view bytes) { return file.Append(bytes); }));
    RETURN_IF_ERROR(file.Commit());
  }
  return absl::OkStatus();
}

// Prepares the new data of a fork, and leaves its model as it is. Python gets temporary copies of
// the parent's tokenizers.
absl::StatusOr<PreparedJob> PrepareData(Connection& connection, const v1::Job& parent,
                                        const v1::JobSpec& spec) {
  std::error_code unknown;
  const Path scratch = std::filesystem::temp_directory_path(unknown) / ("lockstep-" + RandomHex());
  RETURN_IF_ERROR(MakePrivateFolder(scratch));
  const absl::Cleanup tidy = [&] { Remove(scratch); };
  // Maps the place of each copy to the parent's path.
  std::map<std::string, std::string> copies;
  const auto copy = [&](std::string* path) -> absl::Status {
    if (!HasInput(parent, *path)) return absl::OkStatus();
    const std::string folder = scratch / absl::StrCat(copies.size());
    copies[folder] = std::exchange(*path, folder);
    return FetchTokenizerOfParent(connection, parent, copies[folder], folder);
  };
  const auto data_of = [](v1::JobSpec& job) {
    std::vector all = {job.mutable_data()};
    if (job.has_validation()) all.push_back(job.mutable_validation()->mutable_data());
    return all;
  };

  v1::JobSpec local = spec;
  v1::Model& model = *local.mutable_model();
  model.clear_weights();
  if (model.has_lora()) model.mutable_lora()->clear_from();
  if (model.has_hugging_face()) RETURN_IF_ERROR(copy(model.mutable_hugging_face()));
  for (v1::Data* data : data_of(local)) {
    if (data->has_tokenizer_folder()) RETURN_IF_ERROR(copy(data->mutable_tokenizer_folder()));
  }
  ASSIGN_OR_RETURN(PreparedJob prepared, PrepareJob(local, "", JobUse::kPreparing));
  *prepared.spec.mutable_model() = spec.model();
  for (v1::Data* data : data_of(prepared.spec)) {
    if (copies.contains(data->tokenizer_folder()))
      data->set_tokenizer_folder(copies[data->tokenizer_folder()]);
  }
  return prepared;
}

// A fork as it is to be requested, with its resolved runs and the files to upload.
absl::StatusOr<JobFile> ReadFork(const Arguments& arguments, Connection& connection,
                                 const v1::Job& parent, int run) {
  JobFile fork;
  fork.spec = BaseOfFork(parent, run);
  RETURN_IF_ERROR(ApplySettings(arguments.settings, fork.spec));
  // Only the coordinator knows for sure which checkpoint is the newest, so it checks the offset.
  const auto plan = [&] {
    return PlanJob(WithoutStaleFields(fork.spec, parent.runs(run).spec()), kMaxSteps);
  };
  ASSIGN_OR_RETURN(fork.plan, plan());

  const auto has_raw_data = [&](const v1::JobSpec& spec) {
    return std::ranges::any_of(
        std::array{&spec.data(), &spec.validation().data()}, [&](auto* data) {
          const std::string& tokenizer = data->tokenizer_folder();
          return HasDataset(*data) ||
                 (tokenizer.starts_with("hf://") && !HasInput(parent, tokenizer));
        });
  };
  PreparedJob prepared;
  if (std::ranges::any_of(fork.plan.runs, has_raw_data)) {
    ASSIGN_OR_RETURN(prepared, PrepareData(connection, parent, fork.spec));
    fork.spec = prepared.spec;
    ASSIGN_OR_RETURN(fork.plan, plan());
    for (std::string& warning : prepared.warnings) fork.inputs.AddWarning(std::move(warning));
  }

  const SignalCatcher catcher;
  Errors errors;
  for (const v1::JobSpec& spec : fork.plan.runs) {
    for (const InputPath& input : InputPaths(spec)) {
      // The coordinator refuses another model, so there is no use in uploading it.
      if (AsRootPath(input.path) || input.field.starts_with("model.")) continue;
      const Path location = prepared.locations.contains(input.path) ? prepared.locations[input.path]
                                                                    : LocateInput("", input.path);
      // If --set names a file that the parent has too, the coordinator compares the two.
      const auto names_it = [&](const std::string& setting) {
        return absl::StrContains(setting.substr(setting.find('=')), input.path);
      };
      if (!HasInput(parent, input.path) ||
          (std::ranges::any_of(arguments.settings, names_it) && Exists(location)))
        errors.Check(AddInput(spec, input, location, fork.inputs));
    }
  }
  RETURN_IF_ERROR(SignalCatcher::Check());
  RETURN_IF_ERROR(errors.status());
  return fork;
}

}  // namespace

absl::StatusOr<ExitCode> ForkCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Job parent, service->Get(arguments.id));
  ASSIGN_OR_RETURN(const int run, FindRun(parent, arguments.run));
  ASSIGN_OR_RETURN(const JobFile fork, ReadFork(arguments, *service.connection, parent, run));
  RETURN_IF_ERROR(service.StartWorker(fork.plan.runs, arguments));
  RETURN_IF_ERROR(CheckOutFolder(arguments, fork.plan.runs));
  v1::CreateJobRequest uploaded;
  RETURN_IF_ERROR(service->Upload(fork.inputs.files(), uploaded));

  v1::ForkJobRequest request;
  request.set_id(arguments.id);
  request.set_run(arguments.run);
  if (arguments.step) request.set_step(*arguments.step);
  *request.mutable_spec() = fork.spec;
  *request.mutable_inputs() = uploaded.inputs();
  request.mutable_warnings()->Add(fork.inputs.warnings().begin(), fork.inputs.warnings().end());
  request.set_allow_other_numerics(arguments.allow_other_numerics);
  request.set_allow_changed_data(arguments.allow_changed_data);
  ASSIGN_OR_RETURN(*request.mutable_worker(), service.OwnWorker());
  ASSIGN_OR_RETURN(const v1::Job job, service->Fork(request));
  Warn(job.warnings());
  return FollowAndReport(arguments, service, job);
}

}  // namespace lockstep
