#include "common/io/digest.h"

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr size_t kDigestBytes = 32;

}  // namespace

Digester::Digester() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  CHECK(EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr));
}

void Digester::Add(std::string_view bytes) {
  CHECK(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
}

std::string Digester::Finish() {
  std::string bytes(kDigestBytes, '\0');
  CHECK(
      EVP_DigestFinal_ex(context_.get(), reinterpret_cast<unsigned char*>(bytes.data()), nullptr));
  return absl::BytesToHexString(bytes);
}

std::string DigestOf(std::string_view bytes) {
  Digester digester;
  digester.Add(bytes);
  return digester.Finish();
}

absl::StatusOr<std::string> DigestOfFile(const Path& path) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  Digester digester;
  RETURN_IF_ERROR(file.StreamAll([&](std::string_view bytes) {
    digester.Add(bytes);
    return absl::OkStatus();
  }));
  return digester.Finish();
}

absl::Status VerifyFile(const Path& path, std::string_view digest) {
  ASSIGN_OR_RETURN(const std::string actual, DigestOfFile(path));
  if (actual == digest) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(path.string(), " does not have its checksum"));
}

absl::Status CheckDigest(std::string_view text) {
  if (text.size() == 2 * kDigestBytes &&
      text.find_first_not_of("0123456789abcdef") == std::string_view::npos) {
    return absl::OkStatus();
  }
  return BadInput("a digest is a SHA-256 in 64 lower-case hexadecimal digits, not \"",
                  absl::CHexEscape(text.substr(0, 80)), "\"");
}

}  // namespace lockstep
