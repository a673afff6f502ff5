#include "worker/local_inputs.h"

#include <algorithm>

#include "common/formats/image_folder.h"
#include "common/formats/model_folder.h"
#include "common/io/digest.h"
#include "common/spec/failure.h"
#include "common/spec/job_inputs.h"
#include "common/spec/names.h"
#include "common/status.h"

namespace lockstep {
namespace {

bool IsWeightsOfFolder(const std::string& member) {
  return member != kConfigFile && !IsCompanion(member);
}

bool Reads(const v1::JobSpec& run, const v1::InputFile& upload) {
  return std::ranges::any_of(InputPaths(run), [&](const InputPath& input) {
    const bool skips_weights =
        input.kind == v1::FieldRole::MODEL_FOLDER && run.model().init() == v1::Model::RANDOM;
    return input.path == upload.path() && !(skips_weights && IsWeightsOfFolder(upload.member()));
  });
}

std::string NameOf(const std::pair<std::string, std::string>& key) {
  // Only a member that AttemptInputs has made of a text has a slash.
  if (key.second.find('/') != std::string::npos) return "the tokens of " + key.first;
  return key.second.empty() ? key.first : (Path(key.first) / key.second).string();
}

}  // namespace

LocalInputs::~LocalInputs() {
  inputs_.clear();
  context_.cache.Trim();
}

absl::Status LocalInputs::Find(std::span<const v1::JobSpec> runs, const Uploads& uploads) {
  for (const v1::JobSpec& run : runs) {
    for (const InputPath& input : InputPaths(run)) {
      const absl::Status found = FindInRoot(run, input);
      if (!found.ok()) return link_.is_open() ? BadInput(found.message()) : found;
    }
  }
  for (const v1::InputFile& upload : uploads) {
    if (std::ranges::none_of(runs, [&](const auto& run) { return Reads(run, upload); })) continue;
    const Key key = {upload.path(), upload.member()};
    const absl::StatusOr<v1::FileLocation> stored = link_.files().Locate(SourceOf(upload.digest()));
    if (absl::IsNotFound(stored.status())) {
      return absl::NotFoundError(absl::StrCat("the stored copy of ", NameOf(key),
                                              " is lost; submit a job with that file, which stores "
                                              "it again, and then resume this one"));
    }
    RETURN_IF_ERROR(Within("cannot fetch " + NameOf(key), stored.status()));
    // A copy whose digest nobody has checked must not pass for another team's with the same digest.
    inputs_[key] = {.digest = upload.digest(),
                    .cache_name = stored->name() == upload.digest() ? upload.digest()
                                                                    : DigestOf(stored->name()),
                    .bytes = stored->size_bytes()};
  }
  return absl::OkStatus();
}

absl::Status LocalInputs::FindInRoot(const v1::JobSpec& run, const InputPath& input) {
  const std::optional<RootPath> place = AsRootPath(input.path);
  if (!place) return absl::OkStatus();
  const auto root = context_.data_roots.find(place->root);
  if (root == context_.data_roots.end())
    return BadInput(input.field, ": there is no data root named ", place->root);
  const Path location = root->second / place->below;
  if (input.kind == v1::FieldRole::IMAGE_FOLDER)
    return Within(input.field, FindImages(input.path, location, root->second));
  JobInputs found;
  RETURN_IF_ERROR(found.Add(run, input, location, root->second));
  std::string listing;
  for (const v1::LocalFile& file : found.files()) {
    Input& added = inputs_[{file.path(), file.member()}] = {.location = file.location()};
    ASSIGN_OR_RETURN(const File opened, File::OpenToRead(added.location));
    ASSIGN_OR_RETURN(added.modification_stamp, opened.ModificationStamp());
    ASSIGN_OR_RETURN(added.change_stamp, ChangeStamp(opened.Alias()));
    if (!IsWeightsOfFolder(file.member())) absl::StrAppend(&listing, file.member(), "/");
  }
  if (input.kind == v1::FieldRole::MODEL_FOLDER) listings_[input.path] = DigestOf(listing);
  return absl::OkStatus();
}

absl::Status LocalInputs::FindImages(const std::string& path, const Path& folder,
                                     const Path& root) {
  if (inputs_.contains({path, ""})) return absl::OkStatus();
  RETURN_IF_ERROR(ResolveWithin(root, folder).status());
  const auto is_wanted = [&] { return link_.is_open(); };
  ASSIGN_OR_RETURN(const std::string stamp, StampOfImages(folder, root, is_wanted, warnings_));
  const std::string name = DigestOf(absl::StrCat("images ", stamp, " ", folder.string()));
  const auto pack = [&]() -> absl::StatusOr<Cache::Entry> {
    std::vector<std::string> repeated;
    RETURN_IF_ERROR(MakeFolder(context_.scratch_root));
    ASSIGN_OR_RETURN(const File packed,
                     PackImages(folder, root, is_wanted, repeated, context_.scratch_root));
    ASSIGN_OR_RETURN(const std::string after, StampOfImages(folder, root, is_wanted, repeated));
    if (after != stamp) return BadInput(path, " changed while it was packed; try again");
    ASSIGN_OR_RETURN(const int64_t bytes, packed.Size());
    return context_.cache.Put(name, "", bytes, [&](ByteSink to) { return packed.StreamAll(to); });
  };
  ASSIGN_OR_RETURN(Cache::Entry entry, context_.cache.FindOrMake(name, "", is_wanted, pack));
  inputs_[{path, ""}] = {.digest = entry.digest, .change_stamp = stamp, .entry = std::move(entry)};
  return absl::OkStatus();
}

absl::StatusOr<RootFiles> LocalInputs::SurveyRoots(const RootFiles& recorded) {
  std::map<Key, const v1::RootFile*> known;
  for (const v1::RootFile& file : recorded) known[{file.path(), file.member()}] = &file;
  RootFiles surveyed;
  const auto add = [&](const Key& key, const std::string& digest) -> v1::RootFile& {
    v1::RootFile& file = *surveyed.Add();
    file.set_path(key.first);
    file.set_member(key.second);
    file.set_digest(digest);
    return file;
  };
  for (auto& [key, input] : inputs_) {
    if (input.change_stamp.empty()) continue;
    const std::string stamp = DigestOf(input.change_stamp).substr(0, 16);
    if (input.digest.empty() && known.contains(key) && known[key]->stamp() == stamp)
      input.digest = known[key]->digest();
    if (input.digest.empty()) {
      ASSIGN_OR_RETURN(const File file, File::OpenToRead(input.location));
      ASSIGN_OR_RETURN(input.digest,
                       context_.cache.DigestOfOutsideFile(file, input.change_stamp,
                                                          [&] { return link_.is_open(); }));
      ASSIGN_OR_RETURN(const std::string after, file.ModificationStamp());
      if (after != input.modification_stamp)
        return BadInput(NameOf(key), " is being written; resume the job when it is complete");
    }
    add(key, input.digest).set_stamp(stamp);
  }
  for (const auto& [path, digest] : listings_) add({path, kListingMember}, digest);
  return surveyed;
}

absl::Status LocalInputs::Fetch(absl::FunctionRef<bool(const std::string&)> is_needed) {
  // The first round locks the files that are cached, so that no download evicts one of them.
  for (const bool downloads : {false, true}) {
    for (auto& [key, input] : inputs_) {
      if (input.cache_name.empty() || input.entry || !is_needed(key.first)) continue;
      absl::StatusOr<Cache::Entry> entry = context_.cache.FindOrMake(
          input.cache_name, input.digest, [&] { return link_.is_open(); },
          [&] { return downloads ? Download(input) : absl::NotFoundError(""); });
      if (downloads) RETURN_IF_ERROR(Within("cannot fetch " + NameOf(key), entry.status()));
      if (entry.ok()) input.entry = *std::move(entry);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Cache::Entry> LocalInputs::Download(const Input& input) {
  const v1::LocateFileRequest source = SourceOf(input.digest);
  // Bytes may also be damaged on their way, so the stored copy is given up only at the second try.
  for (int tries = 0; tries < 2; ++tries) {
    absl::StatusOr<Cache::Entry> entry =
        context_.cache.Put(input.cache_name, input.digest, input.bytes,
                           [&](ByteSink sink) { return link_.files().Download(source, sink); });
    if (!absl::IsDataLoss(entry.status()) && !absl::IsNotFound(entry.status())) return entry;
  }
  RETURN_IF_ERROR(link_.ReportDamage(source));
  return absl::DataLossError(
      "its stored copy is damaged; submit a job with the sound file, which replaces that copy, and "
      "then resume this one");
}

v1::LocateFileRequest LocalInputs::SourceOf(const std::string& digest) const {
  v1::LocateFileRequest source;
  source.set_digest(digest);
  source.set_team(team_);
  return source;
}

std::string LocalInputs::IdentityOf(const std::string& path, const std::string& member) const {
  const Input& input = inputs_.at({path, member});
  return input.cache_name.empty() ? input.digest : input.cache_name;
}

std::vector<std::string> LocalInputs::MembersOf(const std::string& path) const {
  std::vector<std::string> members;
  for (const auto& [key, input] : inputs_) {
    if (key.first == path) members.push_back(key.second);
  }
  return members;
}

void LocalInputs::Add(const std::string& path, const std::string& member, Cache::Entry entry) {
  inputs_[{path, member}] = {.entry = std::move(entry)};
}

std::vector<v1::LocalFile> LocalInputs::files() const {
  std::vector<v1::LocalFile> files;
  for (const auto& [key, input] : inputs_) {
    if (input.Location().empty()) continue;
    v1::LocalFile& file = files.emplace_back();
    file.set_path(key.first);
    file.set_member(key.second);
    file.set_location(input.Location());
    file.set_stamp(input.modification_stamp);
    if (input.entry) file.set_record(input.entry->record.Alias().string());
  }
  return files;
}

v1::Failure LocalInputs::Distrust(const v1::Failure& damage) const {
  for (const auto& [key, input] : inputs_) {
    if (!input.entry || input.Location() != damage.location()) continue;
    context_.cache.Distrust(input.entry->name);
    // If even a new copy goes bad, the attempt counts, so that a faulty disk cannot restart the run
    // for ever.
    return MakeFailure(
        input.entry->is_fresh ? v1::Failure::STORAGE : v1::Failure::INTERRUPTION,
        absl::StrCat("the cached copy of ", NameOf(key), " is damaged, and will be replaced"));
  }
  return MakeFailure(v1::Failure::STORAGE, damage.text());
}

}  // namespace lockstep
