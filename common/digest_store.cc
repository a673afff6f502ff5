#include "common/digest_store.h"

#include "common/digest.h"
#include "common/status.h"

namespace lockstep {

absl::StatusOr<Path> DigestStore::Find(std::string_view digest) const {
  RETURN_IF_ERROR(CheckDigest(digest));
  Path path = folder_ / digest;
  if (!Exists(path)) {
    return absl::NotFoundError(absl::StrCat("no stored file has the digest ", digest));
  }
  return path;
}

absl::Status DigestStore::Put(std::string_view digest,
                              absl::FunctionRef<absl::Status(ByteSink)> produce) const {
  RETURN_IF_ERROR(CheckDigest(digest));
  ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder_ / digest));
  Digester digester;
  RETURN_IF_ERROR(produce([&](std::string_view bytes) {
    digester.Add(bytes);
    return file.Append(bytes);
  }));
  if (const std::string actual = digester.Finish(); actual != digest) {
    return absl::DataLossError(absl::StrCat("the bytes given as ", digest, " have the digest ",
                                            actual, "; the file changed or is damaged"));
  }
  return file.Commit();
}

void DigestStore::Erase(std::string_view digest) const {
  if (const absl::StatusOr<Path> path = Find(digest); path.ok()) Remove(*path);
}

}  // namespace lockstep
