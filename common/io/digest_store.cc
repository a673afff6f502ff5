#include "common/io/digest_store.h"

#include "common/io/digest.h"
#include "common/status.h"

namespace lockstep {

absl::StatusOr<Path> DigestStore::Find(std::string_view digest) const {
  RETURN_IF_ERROR(CheckDigest(digest));
  Path path = folder_ / digest;
  if (!Exists(path)) return NoSuchFile(digest);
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

std::vector<DigestStore::Stored> DigestStore::List() const {
  std::vector<Stored> files;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, gone)) {
    Stored file = {entry.path().filename(), static_cast<int64_t>(entry.file_size(gone)),
                   entry.last_write_time(gone)};
    if (!gone && file.bytes >= 0 && CheckDigest(file.digest).ok()) files.push_back(std::move(file));
  }
  return files;
}

absl::Status NoSuchFile(std::string_view digest) {
  return absl::NotFoundError(absl::StrCat("no stored file has the digest ", digest));
}

}  // namespace lockstep
