#pragma once

#include <map>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

using RootFiles = google::protobuf::RepeatedPtrField<v1::RootFile>;

// The `RootFile.member` that stands for the list of a model folder's files.
inline constexpr char kListingMember[] = "/";

// Adds to `recorded` those of `found` that it lacks. Returns FailedPrecondition, and changes
// nothing, if it has other content for any of them.
inline absl::Status MergeRootFiles(const RootFiles& found, RootFiles& recorded) {
  std::map<std::pair<std::string, std::string>, std::string> digests;
  for (const v1::RootFile& file : recorded) digests[{file.path(), file.member()}] = file.digest();
  RootFiles added;
  std::vector<std::string> changed;
  for (const v1::RootFile& file : found) {
    const auto [known, is_new] = digests.try_emplace({file.path(), file.member()}, file.digest());
    if (is_new) *added.Add() = file;
    if (known->second == file.digest()) continue;
    changed.push_back(file.member() == kListingMember ? "the list of files in " + file.path()
                      : file.member().empty()         ? file.path()
                                                      : file.path() + "/" + file.member());
  }
  if (changed.empty()) {
    recorded.MergeFrom(added);
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the job first read other content than is now in ", BoundedList(changed),
                   "; put that back on every worker and resume the job, or resume it with "
                   "--allow-changed-data"));
}

}  // namespace lockstep
