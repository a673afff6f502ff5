#include "client/job/prepare_command.h"

#include <iostream>
#include <vector>

#include "client/job/job_file.h"
#include "client/signal_catcher.h"
#include "common/formats/prepared_folder.h"
#include "common/io/json.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::Status CopyWhole(const Path& from, const Path& to) {
  ASSIGN_OR_RETURN(const File source, File::OpenToRead(from));
  ASSIGN_OR_RETURN(AtomicFile copy, AtomicFile::Create(to));
  RETURN_IF_ERROR(source.StreamAll([&](std::string_view bytes) {
    RETURN_IF_ERROR(SignalCatcher::Check());
    return copy.Append(bytes);
  }));
  return copy.Commit();
}

// Copies the input `path` of the job to `target`.
absl::Status CopyInput(const JobFile& job, const std::string& path, const Path& target) {
  std::map<std::string, Path> members;
  for (const v1::LocalFile& file : job.inputs.files()) {
    if (file.path() == path) members[file.member()] = file.location();
  }
  const Path folder = members.contains("") ? target.parent_path() : target;
  RETURN_IF_ERROR(MakeFolder(folder));
  AtomicFile::RemoveLeftovers(folder);
  if (members.contains("")) return CopyWhole(members[""], target);
  // Until this file is back, no job takes the folder for a whole one.
  Remove(target / kPreparedFile);
  Remove(target / kPreparedTargetsFile);
  for (const auto& [member, location] : members) {
    if (member != kPreparedFile) RETURN_IF_ERROR(CopyWhole(location, target / member));
  }
  return CopyWhole(members[kPreparedFile], target / kPreparedFile);
}

// An input that the preparation may have made.
struct Output {
  std::string field;
  std::string path;
  Path target;
};

void AddSources(const std::string& field, const v1::Data& data, const Path& folder,
                std::vector<Output>& outputs) {
  outputs.push_back({field + ".prepared", data.prepared(), folder});
  for (int i = 0; i < data.mix_size(); ++i) {
    outputs.push_back({absl::StrCat(field, ".mix[", i, "].prepared"), data.mix(i).prepared(),
                       folder / absl::StrCat("mix-", i)});
  }
}

}  // namespace

absl::StatusOr<ExitCode> PrepareCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const JobFile job,
                   ReadJobFile(arguments.job_file, arguments.settings, JobUse::kPreparing));
  for (const std::string& warning : job.inputs.warnings())
    std::cerr << "warning: " << warning << '\n';
  const Path out = arguments.folder;
  const SignalCatcher catcher;
  Json written = Json::object();
  std::vector<Output> outputs;
  AddSources("data", job.spec.data(), out, outputs);
  AddSources("validation.data", job.spec.validation().data(), out / "validation", outputs);
  outputs.push_back({"model.graph", job.spec.model().graph(), out / "graph.pt2"});
  for (const auto& [field, path, target] : outputs) {
    if (!job.made.contains(path)) continue;
    RETURN_IF_ERROR(Within("--out", CopyInput(job, path, target)));
    written[field] = target.string();
  }
  if (written.empty()) {
    return BadInput(arguments.job_file, " has nothing to prepare: no data.dataset, and no ",
                    "model.hugging_face that needs a graph");
  }
  if (arguments.json) std::cout << written.dump(2) << '\n';
  for (const auto& [field, target] : written.items()) {
    if (!arguments.json) std::cout << field << ": " << target.get<std::string>() << '\n';
  }
  return ExitCode::kDone;
}

}  // namespace lockstep
