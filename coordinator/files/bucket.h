#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace Aws::S3 {
class S3Client;
}  // namespace Aws::S3

namespace lockstep {

// The objects below one prefix of an S3 bucket. Keys are given without that prefix. Thread-safe.
//
// The credentials, the region and the endpoint are found as AWS's own tools find them. A call
// returns StoreOutage if it may succeed when repeated, and FailedPrecondition if the store refuses
// it.
class Bucket {
 public:
  struct Object {
    int64_t bytes;
    std::string etag;
  };

  struct Upload {
    std::string key;
    std::string id;
  };

  // `url` has the form s3://BUCKET or s3://BUCKET/PREFIX, to which `folder` is added. An endpoint
  // on another host must use HTTPS, unless `allows_http`. The store is not called.
  static absl::StatusOr<std::unique_ptr<Bucket>> Open(std::string_view url, std::string_view folder,
                                                      bool allows_http);

  ~Bucket();

  // The HTTP URL of the bucket itself.
  const std::string& endpoint() const { return endpoint_; }

  // Returns s3://BUCKET/PREFIX/KEY, for messages.
  std::string UrlOf(const std::string& key) const;

  // NotFound may also mean that the bucket is missing, or come from a proxy.
  absl::StatusOr<Object> Describe(const std::string& key) const;

  // These two are for small objects.
  absl::StatusOr<std::string> Get(const std::string& key) const;
  absl::Status Put(const std::string& key, const std::string& content) const;

  // Deleting an object that does not exist succeeds.
  absl::Status Delete(const std::string& key) const;
  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) const;

  // A multipart upload, whose object appears only when it is completed.
  absl::StatusOr<Upload> StartUpload(const std::string& key) const;
  // Returns NotFound if the upload has ended, and DataLoss if the store has other parts.
  absl::Status CompleteUpload(const Upload& upload, std::span<const std::string> etags) const;
  absl::Status AbortUpload(const Upload& upload) const;
  absl::StatusOr<std::vector<Upload>> ListUploads(const std::string& prefix) const;

  // These return URLs with which anyone may make one kind of request, for 15 minutes.
  absl::StatusOr<std::string> SignGet(const std::string& key) const;
  absl::StatusOr<std::string> SignPart(const Upload& upload, int number, int64_t bytes,
                                       const std::string& content_md5) const;

 private:
  struct Signing;

  Bucket() = default;

  template <typename Request>
  Request RequestFor(const std::string& key) const;
  absl::StatusOr<std::string> Sign(const std::string& key, const Signing& signing) const;

  std::string name_;
  std::string prefix_;
  std::string region_;
  std::string endpoint_;
  std::unique_ptr<Aws::S3::S3Client> client_;
};

}  // namespace lockstep
