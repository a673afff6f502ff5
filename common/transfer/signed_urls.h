// Reads and writes parts of objects through the URLs that a coordinator has signed. Thread-safe.
//
// Each function makes one request, and stops with Cancelled as soon as `is_wanted` returns false.
//   StoreOutage: the request may succeed if it is repeated.
//   NotFound: the store says that the object or the upload does not exist.
//   PermissionDenied: the store refuses the URL, which may have expired.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace lockstep {

// An Unavailable error that says that the object store is out of reach, and not the coordinator.
absl::Status StoreOutage(std::string_view cause);
bool IsStoreOutage(const absl::Status& status);

// Returns the file of certificates by which an object store is verified: the one that
// AWS_CA_BUNDLE or SSL_CERT_FILE names, or else the system's.
std::string CertificateBundle();

// `size` must be above 0. Returns DataLoss if the object ends before the range does.
absl::StatusOr<std::string> GetRange(const std::string& url, int64_t offset, int64_t size,
                                     absl::FunctionRef<bool()> is_wanted);

// The value of the header Content-MD5.
std::string ContentMd5(std::string_view bytes);

// Returns the part's ETag.
absl::StatusOr<std::string> PutPart(const std::string& url, std::string_view bytes,
                                    const std::string& content_md5,
                                    absl::FunctionRef<bool()> is_wanted);

}  // namespace lockstep
