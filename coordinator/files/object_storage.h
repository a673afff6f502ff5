#pragma once

#include <memory>
#include <string>

#include "coordinator/files/bucket.h"
#include "coordinator/store/stores.h"
#include "lockstep/v1/file_service.pb.h"

namespace lockstep {

// A cluster's part of a bucket, into which callers upload directly. Thread-safe.
//
// Every upload is a multipart upload. A caller gets URLs for its parts alone, and only the
// coordinator completes it. So a URL that outlives its upload or its attempt can change no object.
class ObjectStorage {
 public:
  struct Opened {
    // Null if the coordinator has no object storage.
    std::unique_ptr<ObjectStorage> storage;
    // Whether the coordinator last ran with other storage.
    bool has_changed;
  };

  // `url` is the coordinator's --storage, which may be empty. Returns FailedPrecondition if the
  // database has files in object storage that `url` does not lead to, as they would all be taken
  // for lost.
  static absl::StatusOr<Opened> Open(const std::string& url, bool allows_http, Stores& stores);

  const Bucket& bucket() const { return *bucket_; }

  // Returns NotFound only if the store itself is there, and lacks the object.
  absl::StatusOr<Bucket::Object> Describe(const std::string& key) const;

  // Tries what an upload needs of the store.
  absl::Status CheckWritable() const;

  // These are the RPCs of the same names. `team` is the caller's. The caller has checked that it
  // may write the file, and the file's size.
  absl::StatusOr<v1::Upload> StartUpload(const std::string& team,
                                         const v1::StartUploadRequest& request) const;
  absl::StatusOr<std::string> SignPart(const std::string& team,
                                       const v1::SignPartRequest& request) const;

  struct Finished {
    std::string key;
    Bucket::Object object;
  };
  absl::StatusOr<Finished> FinishUpload(const std::string& team,
                                        const v1::FinishUploadRequest& request) const;

 private:
  explicit ObjectStorage(std::unique_ptr<Bucket> bucket) : bucket_(std::move(bucket)) {}

  // Checks the marker, or writes it if `may_be_new`.
  absl::Status Claim(bool may_be_new) const;

  const std::unique_ptr<Bucket> bucket_;
};

}  // namespace lockstep
