// A digest is a SHA-256 as 64 lower-case hexadecimal digits.
#pragma once

#include <openssl/evp.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/io/file.h"

namespace lockstep {

// Computes the digest of bytes that arrive in pieces.
class Digester {
 public:
  Digester();
  void Add(std::string_view bytes);
  // Returns the digest of all that was added. Call it only once.
  std::string Finish();

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_;
};

std::string DigestOf(std::string_view bytes);

absl::StatusOr<std::string> DigestOfFile(const Path& path);

// Returns DataLoss unless the file's content has `digest`.
absl::Status VerifyFile(const Path& path, std::string_view digest);

// Returns InvalidArgument unless `text` has the form of a digest, which also makes it safe as a
// file name.
absl::Status CheckDigest(std::string_view text);

}  // namespace lockstep
