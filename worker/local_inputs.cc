#include "worker/local_inputs.h"

#include "common/net/file_client.h"
#include "common/spec/names.h"
#include "common/status.h"

namespace lockstep {

LocalInputs::~LocalInputs() {
  cached_.clear();
  context_.cache.Trim();
}

absl::StatusOr<std::vector<v1::LocalFile>> LocalInputs::Collect(
    std::span<const v1::JobSpec> runs,
    const google::protobuf::RepeatedPtrField<v1::InputFile>& uploads, CoordinatorLink& link) {
  for (const v1::JobSpec& run : runs) RETURN_IF_ERROR(FindInRoots(run, link));
  std::vector<v1::LocalFile> files = rooted_.files();
  // Locks the files that are already cached, so that no download evicts one that this job needs.
  for (const v1::InputFile& input : uploads) {
    if (auto entry = context_.cache.Find(input.digest()); entry.ok())
      cached_.push_back(*std::move(entry));
  }
  std::vector<Cache::Entry> entries;
  for (const v1::InputFile& input : uploads) {
    ASSIGN_OR_RETURN(Cache::Entry entry,
                     Within("cannot fetch " + (Path(input.path()) / input.member()).string(),
                            Fetch(input.digest(), link)));
    v1::LocalFile& file = files.emplace_back();
    file.set_path(input.path());
    file.set_member(input.member());
    file.set_location(entry.Alias().string());
    entries.push_back(std::move(entry));
  }
  cached_ = std::move(entries);
  return files;
}

absl::StatusOr<Cache::Entry> LocalInputs::Fetch(const std::string& digest, CoordinatorLink& link) {
  absl::StatusOr<Cache::Entry> entry = context_.cache.Find(digest);
  for (int tries = 0; tries < 3 && absl::IsNotFound(entry.status()); ++tries) {
    v1::FileService::Stub stub(context_.transfers);
    v1::GetFileRequest query;
    query.set_digest(digest);
    query.set_only_describes(true);
    ASSIGN_OR_RETURN(const v1::File file, link.Call(stub, &v1::FileService::Stub::GetFile, query));
    v1::DownloadFileRequest request;
    request.set_digest(digest);
    FileClient files(context_.transfers);
    entry = context_.cache.Put(digest, file.size_bytes(), [&](ByteSink sink) {
      return link.Retry(
          [&](grpc::ClientContext& rpc) { return files.Download(rpc, request, sink); });
    });
  }
  return entry;
}

absl::Status LocalInputs::FindInRoots(const v1::JobSpec& run, CoordinatorLink& link) {
  const auto is_wanted = [&] { return !link.AwaitClose(absl::ZeroDuration()); };
  for (const InputPath& input : InputPaths(run)) {
    const std::optional<RootPath> place = AsRootPath(input.path);
    if (!place) continue;
    const auto root = context_.data_roots.find(place->root);
    if (root == context_.data_roots.end())
      return BadInput(input.field, ": there is no data root named ", place->root);
    const absl::Status found =
        rooted_.Add(run, input, root->second / place->below, root->second, is_wanted);
    if (!found.ok()) return BadInput(found.message());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
