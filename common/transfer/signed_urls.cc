#include "common/transfer/signed_urls.h"

#include <curl/curl.h>
#include <openssl/evp.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "absl/synchronization/mutex.h"
#include "common/io/file.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kOutage = "the object store is out of reach: ";

// One request. It borrows an idle handle of libcurl, whose connection it can use again.
class HttpRequest {
 public:
  HttpRequest(const std::string& url, int64_t most_bytes, absl::FunctionRef<bool()> is_wanted)
      : most_bytes_(std::max<int64_t>(most_bytes, 16 << 10)), is_wanted_(is_wanted) {
    static const std::string kCertificates = CertificateBundle();
    Set(CURLOPT_URL, url.c_str());
    Set(CURLOPT_PROTOCOLS_STR, "http,https");
    if (!kCertificates.empty()) Set(CURLOPT_CAINFO, kCertificates.c_str());
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_BUFFERSIZE, 512L << 10);
    Set(CURLOPT_CONNECTTIMEOUT, 10L);
    // A request that has crawled for this long is better started anew.
    Set(CURLOPT_LOW_SPEED_LIMIT, 1000L);
    Set(CURLOPT_LOW_SPEED_TIME, 20L);
    Set(CURLOPT_ERRORBUFFER, error_.data());
    Set(CURLOPT_WRITEFUNCTION, &Receive);
    Set(CURLOPT_WRITEDATA, this);
    Set(CURLOPT_XFERINFOFUNCTION, &Poll);
    Set(CURLOPT_XFERINFODATA, this);
    Set(CURLOPT_NOPROGRESS, 0L);
    body_.reserve(most_bytes);
  }
  HttpRequest(const HttpRequest&) = delete;

  ~HttpRequest() {
    curl_easy_reset(handle_);
    curl_slist_free_all(headers_);
    const absl::MutexLock lock(Idle().mutex);
    Idle().handles.push_back(handle_);
  }

  template <typename Value>
  void Set(CURLoption option, Value value) {
    curl_easy_setopt(handle_, option, value);
  }

  void AddHeader(const std::string& line) { headers_ = curl_slist_append(headers_, line.c_str()); }

  // Returns the body of a successful response.
  absl::StatusOr<std::string> Perform() {
    Set(CURLOPT_HTTPHEADER, headers_);
    const CURLcode result = curl_easy_perform(handle_);
    if (result == CURLE_ABORTED_BY_CALLBACK) return absl::CancelledError("stopped");
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
      return absl::FailedPreconditionError(
          absl::StrCat("cannot verify the object store: ", error_.data(),
                       "; name its certificate authority's file in AWS_CA_BUNDLE"));
    }
    if (result != CURLE_OK) return StoreOutage(error_.data());
    long code = 0;  // NOLINT(google-runtime-int): libcurl's type.
    curl_easy_getinfo(handle_, CURLINFO_RESPONSE_CODE, &code);
    if (code / 100 == 2) return std::move(body_);
    return Refusal(static_cast<int>(code));
  }

  std::string Header(const char* name) const {
    curl_header* header = nullptr;
    return curl_easy_header(handle_, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK
               ? header->value
               : "";
  }

 private:
  struct Pool {
    absl::Mutex mutex;
    std::vector<CURL*> handles;
  };

  static Pool& Idle() {
    static absl::NoDestructor<Pool> pool;
    return *pool;
  }

  static CURL* Borrow() {
    const absl::MutexLock lock(Idle().mutex);
    if (Idle().handles.empty()) return curl_easy_init();
    CURL* const handle = Idle().handles.back();
    Idle().handles.pop_back();
    return handle;
  }

  static size_t Receive(const char* bytes, size_t, size_t count, HttpRequest* request) {
    request->body_.append(bytes, count);
    return std::ssize(request->body_) <= request->most_bytes_ ? count : 0;
  }

  static int Poll(HttpRequest* request, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return request->is_wanted_() ? 0 : 1;
  }

  // Only S3's own word counts as proof that an object is gone, as a proxy may answer 404 for a
  // store that is down. S3 also answers 400 for a request that was slow or damaged on its way.
  absl::Status Refusal(int code) const {
    constexpr std::string_view kTag = "<Code>";
    const size_t tag = body_.find(kTag);
    const std::string_view rest =
        tag == std::string::npos ? "" : std::string_view(body_).substr(tag + kTag.size(), 60);
    const std::string name = ValidUtf8(rest.substr(0, rest.find('<')));
    const std::string cause = absl::StrCat("HTTP ", code, name.empty() ? "" : " ", name);
    const std::string message = "the object store answers " + cause;
    if (name == "NoSuchKey" || name == "NoSuchUpload") return absl::NotFoundError(message);
    if (code == 416) return absl::DataLossError(message);
    if (code == 403) return absl::PermissionDeniedError(message);
    return code / 100 == 3 ? absl::FailedPreconditionError(message) : StoreOutage(cause);
  }

  CURL* const handle_ = Borrow();
  const int64_t most_bytes_;
  const absl::FunctionRef<bool()> is_wanted_;
  curl_slist* headers_ = nullptr;
  std::array<char, CURL_ERROR_SIZE> error_ = {};
  std::string body_;
};

}  // namespace

absl::Status StoreOutage(std::string_view cause) {
  return absl::UnavailableError(absl::StrCat(kOutage, cause));
}

bool IsStoreOutage(const absl::Status& status) {
  return absl::IsUnavailable(status) && status.message().starts_with(kOutage);
}

std::string CertificateBundle() {
  for (const char* variable : {"AWS_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (const char* path = std::getenv(variable); path != nullptr && *path != '\0') return path;
  }
  // The path that is built into libcurl leads to the host on which Lockstep was built.
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (Exists(path)) return path;
  }
  return "";
}

absl::StatusOr<std::string> GetRange(const std::string& url, int64_t offset, int64_t size,
                                     absl::FunctionRef<bool()> is_wanted) {
  HttpRequest request(url, size, is_wanted);
  request.AddHeader(absl::StrCat("Range: bytes=", offset, "-", offset + size - 1));
  ASSIGN_OR_RETURN(std::string bytes, request.Perform());
  if (std::ssize(bytes) == size) return bytes;
  if (request.Header("Content-Range").empty()) return StoreOutage("it did not send the range");
  return absl::DataLossError(absl::StrCat("the object ends at byte ", offset + std::ssize(bytes)));
}

std::string ContentMd5(std::string_view bytes) {
  std::array<unsigned char, 16> md5 = {};
  CHECK(EVP_Digest(bytes.data(), bytes.size(), md5.data(), nullptr, EVP_md5(), nullptr));
  return absl::Base64Escape({reinterpret_cast<const char*>(md5.data()), md5.size()});
}

absl::StatusOr<std::string> PutPart(const std::string& url, std::string_view bytes,
                                    const std::string& content_md5,
                                    absl::FunctionRef<bool()> is_wanted) {
  HttpRequest request(url, 0, is_wanted);
  request.Set(CURLOPT_CUSTOMREQUEST, "PUT");
  request.Set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(bytes.size()));
  request.Set(CURLOPT_POSTFIELDS, bytes.empty() ? "" : bytes.data());
  request.Set(CURLOPT_UPLOAD_BUFFERSIZE, 512L << 10);
  request.AddHeader("Content-MD5: " + content_md5);
  // These two remove headers that libcurl would add.
  request.AddHeader("Content-Type:");
  request.AddHeader("Expect:");
  RETURN_IF_ERROR(request.Perform().status());
  std::string etag = request.Header("ETag");
  if (etag.empty()) return StoreOutage("it gave the part no ETag");
  return etag;
}

}  // namespace lockstep
