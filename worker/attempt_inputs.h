#pragma once

#include "absl/status/statusor.h"
#include "worker/local_inputs.h"

namespace lockstep {

// Brings all that an attempt's ranks read into `inputs`, and no more: no initial weights if it
// restores a checkpoint, and in place of a text its tokens. Those come from the cache, or from
// another of the job's workers, or else are made in `scratch`. It also has the coordinator check
// that the files in data roots are those that the job first read.
class AttemptInputs {
 public:
  // All references must outlive this object.
  AttemptInputs(const WorkerContext& context, StorageLink& link, const AttemptName& name,
                const v1::Assignment& assignment, Path scratch, LocalInputs& inputs);

  // Returns the attempt's failure, if it cannot start.
  std::optional<v1::Failure> Collect();

 private:
  absl::Status CollectOrFail();
  absl::Status DeclareRootFiles();
  absl::Status AddTokens(bool is_validation);
  std::string KeyOfTokens(const v1::Data& data) const;
  absl::StatusOr<Cache::Entry> FetchTokens(const std::string& key);
  absl::StatusOr<Cache::Entry> MakeTokens(const std::string& key, bool is_validation);
  absl::Status PublishTokens(const Cache::Entry& tokens, bool is_validation);

  const WorkerContext& context_;
  StorageLink& link_;
  const AttemptName& name_;
  const v1::Assignment& assignment_;
  const Path scratch_;
  LocalInputs& inputs_;
  const v1::JobSpec run_;
  // Set if the rank program has failed.
  std::optional<v1::Failure> failure_;
};

// The failure of an attempt whose worker met this error. An outage of the storage may pass, and any
// other error would recur.
v1::Failure FailureOf(const absl::Status& error);

}  // namespace lockstep
