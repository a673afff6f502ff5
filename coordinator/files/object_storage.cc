#include "coordinator/files/object_storage.h"

#include <algorithm>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "common/io/digest.h"
#include "common/io/json.h"
#include "common/log.h"
#include "common/status.h"
#include "common/transfer/file_client.h"
#include "common/transfer/signed_urls.h"
#include "common/version.h"
#include "coordinator/files/object_keys.h"

namespace lockstep {
namespace {

// S3 takes 10,000 parts, each but the last of at least 5 MiB.
int64_t PartBytes(const v1::File& file) {
  return std::max(FileClient::kPartBytes, file.size_bytes() / 10'000 + 1);
}

int64_t PartCount(const v1::File& file) {
  return std::max<int64_t>(file.size_bytes() - 1, 0) / PartBytes(file) + 1;
}

// The key is worked out anew for each call, so that a caller can name no key but its own.
absl::StatusOr<Bucket::Upload> UploadOf(const std::string& team, const v1::Upload& upload) {
  constexpr int64_t kMostBytes = 5'000'000'000'000;
  const v1::StartUploadRequest& request = upload.request();
  const std::string& digest = request.file().digest();
  RETURN_IF_ERROR(CheckDigest(digest));
  if (request.file().size_bytes() < 0 || request.file().size_bytes() > kMostBytes)
    return BadInput("size_bytes must be 0 to ", kMostBytes);
  if (upload.nonce().size() > 40 ||
      upload.nonce().find_first_not_of("0123456789abcdef-") != std::string::npos)
    return BadInput("the upload is not one that StartUpload returned");
  if (!request.has_shard())
    return Bucket::Upload{InputPrefix(ObjectName(team, digest)) + upload.nonce(), upload.id()};
  const std::string folder = BucketFolder(request.shard().attempt_id(), request.shard().step());
  return Bucket::Upload{FolderPrefix(folder) + digest, upload.id()};
}

absl::StatusOr<bool> HasObjects(Stores& stores) {
  ASSIGN_OR_RETURN(const auto inputs,
                   stores.database().ReadTexts("SELECT 1 FROM objects LIMIT 1", {}));
  ASSIGN_OR_RETURN(const std::vector<std::string> folders, stores.checkpoints().AllFolders());
  return !inputs.empty() || std::ranges::any_of(folders, IsBucketFolder);
}

}  // namespace

absl::StatusOr<ObjectStorage::Opened> ObjectStorage::Open(const std::string& url, bool allows_http,
                                                          Stores& stores) {
  ASSIGN_OR_RETURN(const std::string id, stores.ClusterId());
  ASSIGN_OR_RETURN(const auto rows, stores.database().ReadTexts("SELECT storage FROM cluster", {}));
  ASSIGN_OR_RETURN(const bool has_objects, HasObjects(stores));
  const std::string& earlier = rows.at(0);
  Opened opened = {nullptr, url != earlier};
  if (url.empty() && has_objects) {
    return absl::FailedPreconditionError(
        absl::StrCat("the jobs have files in ", earlier, "; give that as --storage, or move them ",
                     "to a folder with `lockstep backup` and `lockstep restore`"));
  }
  if (!url.empty()) {
    const std::string flag = "--storage " + url;
    ASSIGN_OR_RETURN(auto bucket, Within(flag, Bucket::Open(url, id, allows_http)));
    opened.storage.reset(new ObjectStorage(std::move(bucket)));
    const absl::Status claimed = opened.storage->Claim(!has_objects);
    // Running jobs need their coordinator during an outage too.
    if (!IsStoreOutage(claimed) || opened.has_changed)
      RETURN_IF_ERROR(Within(flag + " at " + opened.storage->bucket().endpoint(), claimed));
    LOG_IF(WARNING, !claimed.ok()) << claimed.message();
    LogEvent("storage_opened", opened.storage->bucket().UrlOf(""), {});
  }
  if (opened.has_changed)
    RETURN_IF_ERROR(stores.database().Execute("UPDATE cluster SET storage = ?", {url}));
  return opened;
}

absl::Status ObjectStorage::Claim(bool may_be_new) const {
  const absl::StatusOr<std::string> marker = bucket_->Get(kMarkerKey);
  if (absl::IsNotFound(marker.status())) {
    if (may_be_new)
      return bucket_->Put(kMarkerKey, Json({{"format_version", kBucketFormatVersion}}).dump());
    return absl::FailedPreconditionError(
        absl::StrCat(bucket_->UrlOf(kMarkerKey), " is missing, so the jobs' files lie elsewhere; ",
                     "give their place, or copy them here"));
  }
  RETURN_IF_ERROR(marker.status());
  ASSIGN_OR_RETURN(Json fields, Within(bucket_->UrlOf(kMarkerKey), ParseJsonObject(*marker)));
  if (fields["format_version"] == kBucketFormatVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      bucket_->UrlOf(kMarkerKey), " has format version ", fields["format_version"].dump(),
      ", and this release reads version ", kBucketFormatVersion, "; upgrade Lockstep"));
}

absl::StatusOr<Bucket::Object> ObjectStorage::Describe(const std::string& key) const {
  absl::StatusOr<Bucket::Object> object = bucket_->Describe(key);
  if (!absl::IsNotFound(object.status())) return object;
  // The answer may have come from a proxy whose store was down, and has come up since.
  if (bucket_->Describe(kMarkerKey).ok()) return bucket_->Describe(key);
  return StoreOutage(bucket_->UrlOf(kMarkerKey) + " cannot be found");
}

absl::Status ObjectStorage::CheckWritable() const {
  ASSIGN_OR_RETURN(const Bucket::Upload upload,
                   bucket_->StartUpload(InputPrefix("/probe") + NewNonce()));
  // If this fails, the upload is given up later like any other.
  bucket_->AbortUpload(upload).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<v1::Upload> ObjectStorage::StartUpload(const std::string& team,
                                                      const v1::StartUploadRequest& request) const {
  v1::Upload upload;
  *upload.mutable_request() = request;
  upload.set_part_bytes(PartBytes(request.file()));
  upload.set_nonce(NewNonce());
  ASSIGN_OR_RETURN(const Bucket::Upload wanted, UploadOf(team, upload));
  ASSIGN_OR_RETURN(const Bucket::Upload started, bucket_->StartUpload(wanted.key));
  upload.set_id(started.id);
  return upload;
}

absl::StatusOr<std::string> ObjectStorage::SignPart(const std::string& team,
                                                    const v1::SignPartRequest& request) const {
  ASSIGN_OR_RETURN(const Bucket::Upload upload, UploadOf(team, request.upload()));
  const v1::File& file = request.upload().request().file();
  if (request.number() < 1 || request.number() > PartCount(file))
    return BadInput("the upload has the parts 1 to ", PartCount(file));
  // Without an id, the URL would write the object itself.
  if (upload.id.empty()) return BadInput("the upload is not one that StartUpload returned");
  std::string md5;
  if (!absl::Base64Unescape(request.content_md5(), &md5) || md5.size() != 16)
    return BadInput("content_md5 is not an MD5 in base64");
  const int64_t offset = (request.number() - 1) * PartBytes(file);
  return bucket_->SignPart(upload, request.number(),
                           std::min(PartBytes(file), file.size_bytes() - offset),
                           absl::Base64Escape(md5));
}

absl::StatusOr<ObjectStorage::Finished> ObjectStorage::FinishUpload(
    const std::string& team, const v1::FinishUploadRequest& request) const {
  ASSIGN_OR_RETURN(const Bucket::Upload upload, UploadOf(team, request.upload()));
  const v1::File& file = request.upload().request().file();
  if (request.etags_size() != PartCount(file))
    return BadInput("the upload has ", PartCount(file), " parts; give the ETag of each");
  const std::vector<std::string> etags(request.etags().begin(), request.etags().end());
  // NotFound is also the answer to a repeat of a call that has succeeded.
  const absl::Status completed = bucket_->CompleteUpload(upload, etags);
  if (!absl::IsNotFound(completed)) RETURN_IF_ERROR(completed);
  const absl::StatusOr<Bucket::Object> object = Describe(upload.key);
  if (absl::IsNotFound(object.status())) {
    return absl::NotFoundError(
        "the upload was given up; try again, or raise the coordinator's --upload-grace");
  }
  RETURN_IF_ERROR(object.status());
  if (object->bytes == file.size_bytes()) return Finished{upload.key, *object};
  return absl::DataLossError(absl::StrCat(bucket_->UrlOf(upload.key), " has ", object->bytes,
                                          " bytes, not ", file.size_bytes()));
}

}  // namespace lockstep
