#include "coordinator/files/bucket.h"

#include <algorithm>
#include <iterator>
#include <regex>

#include "absl/strings/strip.h"
#include "aws/core/Aws.h"
#include "aws/core/auth/AWSCredentialsProviderChain.h"
#include "aws/core/client/DefaultRetryStrategy.h"
#include "aws/core/config/EndpointResolver.h"
#include "aws/s3/S3Client.h"
#include "aws/s3/model/AbortMultipartUploadRequest.h"
#include "aws/s3/model/CompleteMultipartUploadRequest.h"
#include "aws/s3/model/CreateMultipartUploadRequest.h"
#include "aws/s3/model/DeleteObjectRequest.h"
#include "aws/s3/model/GetObjectRequest.h"
#include "aws/s3/model/HeadObjectRequest.h"
#include "aws/s3/model/ListMultipartUploadsRequest.h"
#include "aws/s3/model/ListObjectsV2Request.h"
#include "aws/s3/model/PutObjectRequest.h"
#include "common/net/address.h"
#include "common/status.h"
#include "common/text.h"
#include "common/transfer/signed_urls.h"

namespace lockstep {
namespace {

namespace s3 = Aws::S3::Model;

template <typename Outcome>
absl::Status StatusOf(const Outcome& outcome) {
  if (outcome.IsSuccess()) return absl::OkStatus();
  const auto& error = outcome.GetError();
  const std::string& name = error.GetExceptionName();
  const int code = static_cast<int>(error.GetResponseCode());
  const std::string cause =
      ValidUtf8(Shortened(code < 0 ? error.GetMessage()
                                   : absl::StrCat("HTTP ", code, name.empty() ? "" : " ", name,
                                                  ", ", error.GetMessage()),
                          300));
  const std::string message = "the object store answers " + cause;
  if (name == "NoSuchKey" || name == "NoSuchUpload") return absl::NotFoundError(message);
  if (name.starts_with("InvalidPart") || name == "EntityTooSmall")
    return absl::DataLossError(message);
  const bool is_refusal = code == 301 || code == 403 || name == "NoSuchBucket" ||
                          (code == 400 && !name.empty() && !error.ShouldRetry());
  return is_refusal ? absl::FailedPreconditionError(message) : StoreOutage(cause);
}

Aws::S3::S3ClientConfiguration ClientSettings() {
  // The SDK is never shut down, as that would have to come after every thread's last call.
  [[maybe_unused]] static const bool kIsReady = (Aws::InitAPI(Aws::SDKOptions()), true);
  // Asking the instance's metadata for a region would delay the start on hosts that have none.
  Aws::S3::S3ClientConfiguration settings({.shouldDisableIMDS = true});
  settings.endpointOverride =
      Aws::Config::EndpointResolver::EndpointSource("s3", settings.profileName);
  settings.useVirtualAddressing = settings.endpointOverride.empty();
  settings.caFile = CertificateBundle();
  settings.allowSystemProxy = true;
  settings.maxConnections = 64;
  settings.connectTimeoutMs = 5'000;
  settings.requestTimeoutMs = 20'000;
  // Callers repeat for much longer, and say so.
  settings.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(2);
  // Not every store knows the newer checksum headers. Each part is checked by its MD5 instead.
  settings.checksumConfig = {Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED,
                             Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED};
  return settings;
}

absl::Status CheckEncrypted(const Aws::Http::URI& endpoint) {
  if (endpoint.GetScheme() == Aws::Http::Scheme::HTTPS ||
      IsLocalAddress(absl::StrCat(endpoint.GetAuthority(), ":", endpoint.GetPort())))
    return absl::OkStatus();
  return BadInput("the endpoint ", endpoint.GetURIString(), " has no TLS; give one with https://, ",
                  "or --insecure on a network that you trust");
}

}  // namespace

struct Bucket::Signing {
  Aws::Http::HttpMethod method;
  Aws::Http::QueryStringParameterCollection query = {};
  Aws::Http::HeaderValueCollection headers = {};
};

absl::StatusOr<std::unique_ptr<Bucket>> Bucket::Open(std::string_view url, std::string_view folder,
                                                     bool allows_http) {
  static const std::regex kForm(R"(s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((/\w[\w.=-]*)*)/?)");
  std::match_results<std::string_view::const_iterator> parts;
  if (url.size() > 512 || !std::regex_match(url.begin(), url.end(), parts, kForm)) {
    return BadInput(
        "give s3://BUCKET or s3://BUCKET/PREFIX, of at most 512 bytes. Each folder of the ",
        "prefix starts with a letter or a digit, and may also have the signs . _ = -. An ",
        "endpoint goes in AWS_ENDPOINT_URL");
  }
  std::unique_ptr<Bucket> bucket(new Bucket());
  bucket->name_ = parts[1];
  bucket->prefix_ = absl::StrCat(parts[2].str(), "/", folder, "/").substr(1);

  const Aws::S3::S3ClientConfiguration settings = ClientSettings();
  if (const std::string& given = settings.endpointOverride;
      !given.empty() && !given.starts_with("http://") && !given.starts_with("https://"))
    return BadInput("the endpoint ", given, " must start with https:// or http://");
  const auto credentials = std::make_shared<Aws::Auth::DefaultAWSCredentialsProviderChain>();
  if (credentials->GetAWSCredentials().IsEmpty()) {
    return BadInput("there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, ",
                    "or give the coordinator a role");
  }
  bucket->region_ = settings.region;
  bucket->client_ = std::make_unique<Aws::S3::S3Client>(credentials, nullptr, settings);
  const auto endpoint =
      bucket->client_->accessEndpointProvider()->ResolveEndpoint({{"Bucket", bucket->name_}});
  if (!endpoint.IsSuccess()) return BadInput(endpoint.GetError().GetMessage());
  bucket->endpoint_ = absl::StripSuffix(endpoint.GetResult().GetURL(), "/");
  if (!allows_http) RETURN_IF_ERROR(CheckEncrypted(bucket->endpoint_));
  return bucket;
}

Bucket::~Bucket() = default;

std::string Bucket::UrlOf(const std::string& key) const {
  return absl::StrCat("s3://", name_, "/", prefix_, key);
}

template <typename Request>
Request Bucket::RequestFor(const std::string& key) const {
  return Request().WithBucket(name_).WithKey(prefix_ + key);
}

absl::StatusOr<Bucket::Object> Bucket::Describe(const std::string& key) const {
  const auto outcome = client_->HeadObject(RequestFor<s3::HeadObjectRequest>(key));
  if (!outcome.IsSuccess() &&
      outcome.GetError().GetResponseCode() == Aws::Http::HttpResponseCode::NOT_FOUND)
    return absl::NotFoundError(UrlOf(key) + " does not exist");
  RETURN_IF_ERROR(StatusOf(outcome));
  return Object{outcome.GetResult().GetContentLength(), outcome.GetResult().GetETag()};
}

absl::StatusOr<std::string> Bucket::Get(const std::string& key) const {
  auto outcome = client_->GetObject(RequestFor<s3::GetObjectRequest>(key));
  RETURN_IF_ERROR(StatusOf(outcome));
  return std::string(std::istreambuf_iterator<char>(outcome.GetResult().GetBody()), {});
}

absl::Status Bucket::Put(const std::string& key, const std::string& content) const {
  auto request = RequestFor<s3::PutObjectRequest>(key);
  request.SetBody(std::make_shared<Aws::StringStream>(content));
  return StatusOf(client_->PutObject(request));
}

absl::Status Bucket::Delete(const std::string& key) const {
  const absl::Status status =
      StatusOf(client_->DeleteObject(RequestFor<s3::DeleteObjectRequest>(key)));
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::vector<std::string>> Bucket::List(const std::string& prefix) const {
  auto request = s3::ListObjectsV2Request().WithBucket(name_).WithPrefix(prefix_ + prefix);
  std::vector<std::string> keys;
  while (true) {
    const auto outcome = client_->ListObjectsV2(request);
    RETURN_IF_ERROR(StatusOf(outcome));
    for (const s3::Object& object : outcome.GetResult().GetContents()) {
      if (object.GetKey().starts_with(prefix_ + prefix))
        keys.push_back(object.GetKey().substr(prefix_.size()));
    }
    if (!outcome.GetResult().GetIsTruncated()) return keys;
    request.SetContinuationToken(outcome.GetResult().GetNextContinuationToken());
  }
}

absl::StatusOr<Bucket::Upload> Bucket::StartUpload(const std::string& key) const {
  const auto outcome = client_->CreateMultipartUpload(
      RequestFor<s3::CreateMultipartUploadRequest>(key).WithContentType(
          "application/octet-stream"));
  RETURN_IF_ERROR(StatusOf(outcome));
  return Upload{key, outcome.GetResult().GetUploadId()};
}

absl::Status Bucket::CompleteUpload(const Upload& upload,
                                    std::span<const std::string> etags) const {
  s3::CompletedMultipartUpload parts;
  for (int number = 0; const std::string& etag : etags)
    parts.AddParts(s3::CompletedPart().WithPartNumber(++number).WithETag(etag));
  return StatusOf(
      client_->CompleteMultipartUpload(RequestFor<s3::CompleteMultipartUploadRequest>(upload.key)
                                           .WithUploadId(upload.id)
                                           .WithMultipartUpload(parts)));
}

absl::Status Bucket::AbortUpload(const Upload& upload) const {
  const absl::Status status = StatusOf(client_->AbortMultipartUpload(
      RequestFor<s3::AbortMultipartUploadRequest>(upload.key).WithUploadId(upload.id)));
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::vector<Bucket::Upload>> Bucket::ListUploads(const std::string& prefix) const {
  auto request = s3::ListMultipartUploadsRequest().WithBucket(name_).WithPrefix(prefix_ + prefix);
  std::vector<Upload> uploads;
  while (true) {
    const auto outcome = client_->ListMultipartUploads(request);
    RETURN_IF_ERROR(StatusOf(outcome));
    for (const s3::MultipartUpload& upload : outcome.GetResult().GetUploads()) {
      if (upload.GetKey().starts_with(prefix_ + prefix))
        uploads.push_back({upload.GetKey().substr(prefix_.size()), upload.GetUploadId()});
    }
    if (!outcome.GetResult().GetIsTruncated()) return uploads;
    request.SetKeyMarker(outcome.GetResult().GetNextKeyMarker());
    request.SetUploadIdMarker(outcome.GetResult().GetNextUploadIdMarker());
  }
}

absl::StatusOr<std::string> Bucket::SignGet(const std::string& key) const {
  return Sign(key, {Aws::Http::HttpMethod::HTTP_GET});
}

absl::StatusOr<std::string> Bucket::SignPart(const Upload& upload, int number, int64_t bytes,
                                             const std::string& content_md5) const {
  return Sign(upload.key,
              {Aws::Http::HttpMethod::HTTP_PUT,
               {{"partNumber", absl::StrCat(number)}, {"uploadId", upload.id}},
               {{"content-length", absl::StrCat(bytes)}, {"content-md5", content_md5}}});
}

absl::StatusOr<std::string> Bucket::Sign(const std::string& key, const Signing& signing) const {
  constexpr int kSeconds = 15 * 60;
  Aws::Http::URI uri(absl::StrCat(endpoint_, "/", prefix_, key));
  for (const auto& [name, value] : signing.query) uri.AddQueryStringParameter(name.c_str(), value);
  // S3Client hides this overload, which is the one that signs a query too.
  std::string url = client_->Aws::Client::AWSClient::GeneratePresignedUrl(
      uri, signing.method, region_.c_str(), "s3", signing.headers, kSeconds);
  if (url.find("X-Amz-Signature=") != std::string::npos) return url;
  return StoreOutage("the coordinator could not renew its credentials");
}

}  // namespace lockstep
