#include "common/spec/job_inputs.h"

#include "common/formats/image_folder.h"
#include "common/formats/model_folder.h"
#include "common/formats/prepared_folder.h"
#include "common/status.h"

namespace lockstep {

absl::Status JobInputs::Add(const v1::JobSpec& run, const InputPath& input, const Path& location,
                            const Path& root, const std::function<bool()>& is_wanted) {
  return Within(input.field, AddFiles(run, input, location, root, is_wanted));
}

absl::Status JobInputs::AddFiles(const v1::JobSpec& run, const InputPath& input,
                                 const Path& location, const Path& root,
                                 const std::function<bool()>& is_wanted) {
  if (!root.empty()) RETURN_IF_ERROR(ResolveWithin(root, location).status());
  if (input.kind == v1::FieldRole::IMAGE_FOLDER) {
    if (locations_.contains({input.path, ""})) return absl::OkStatus();
    ASSIGN_OR_RETURN(File pack, PackImages(location, root, is_wanted, warnings_));
    locations_[{input.path, ""}] = pack.Alias();
    packs_.push_back(std::move(pack));
    return absl::OkStatus();
  }
  std::vector<std::string> members = {""};
  std::error_code unreadable;
  if (input.kind == v1::FieldRole::MODEL_FOLDER) {
    ASSIGN_OR_RETURN(members, ListModelFolder(location, run.model().init() != v1::Model::RANDOM));
  } else if (input.kind == v1::FieldRole::WEIGHTS && is_directory(location, unreadable)) {
    ASSIGN_OR_RETURN(members, ListWeights(location));
  } else if (input.kind == v1::FieldRole::PREPARED_FOLDER) {
    if (!Exists(location / kPreparedFile)) {
      return BadInput(input.path, " has no ", kPreparedFile,
                      "; give a folder that `lockstep prepare` wrote");
    }
    members.assign(kPreparedFiles.begin(), kPreparedFiles.end());
    if (Exists(location / kPreparedTargetsFile)) members.emplace_back(kPreparedTargetsFile);
  } else if (input.kind == v1::FieldRole::TOKENIZER_FOLDER) {
    ASSIGN_OR_RETURN(members, ListTokenizerFolder(location));
  } else if (input.kind == v1::FieldRole::ADAPTER_FOLDER) {
    members = {kAdapterFile, kAdapterWeightsFile};
  } else if (input.kind == v1::FieldRole::TRACE_FOLDER) {
    ASSIGN_OR_RETURN(members, ListFilesOfSteps(location));
  }
  for (const std::string& member : members) {
    Path file = member.empty() ? location : location / member;
    if (!root.empty()) {
      ASSIGN_OR_RETURN(file, ResolveWithin(root, file));
    }
    RETURN_IF_ERROR(File::OpenToRead(file).status());
    locations_[{input.path, member}] = file;
  }
  return absl::OkStatus();
}

std::vector<v1::LocalFile> JobInputs::files() const {
  std::vector<v1::LocalFile> files;
  for (const auto& [name, location] : locations_) {
    v1::LocalFile& file = files.emplace_back();
    file.set_path(name.first);
    file.set_member(name.second);
    file.set_location(location.string());
  }
  return files;
}

}  // namespace lockstep
