#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "common/io/digest_store.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// A worker's copies of inputs, and the tokens and packed images that it has made of them. Each file
// has a record with its block checksums, against which ranks check what they read. When the files
// exceed the size limit, the least recently used are evicted. Thread-safe, and several workers may
// share the folder.
//
// A file's name has the form of a digest, but need not be the digest of its content.
class Cache {
 public:
  // A file that is not evicted while the entry lives. Give other processes the aliases of its two
  // files and not their names, which a second copy may take over.
  struct Entry {
    std::string name;
    std::string digest;
    File file;
    File record;
    // Whether all of the file was read or written just now.
    bool is_fresh = false;
  };

  using Producer = absl::FunctionRef<absl::Status(ByteSink)>;
  using IsWanted = absl::FunctionRef<bool()>;

  // `folder` must exist. Unless `stored_files` is empty, the files in that folder count as cached,
  // but are never changed or evicted.
  Cache(Path folder, int64_t max_bytes, Path stored_files);

  // Returns the file, after calling `make` if the cache lacks it. Other callers with this name wait
  // meanwhile. A file with no sound record counts as lacking, unless it proves to have `digest`,
  // which may be empty.
  absl::StatusOr<Entry> FindOrMake(const std::string& name, const std::string& digest,
                                   IsWanted is_wanted,
                                   absl::FunctionRef<absl::StatusOr<Entry>()> make);

  // Makes room for `bytes`, and stores what `produce` gives. Unless `digest` is empty, it stores
  // nothing and returns DataLoss if the bytes have another.
  absl::StatusOr<Entry> Put(const std::string& name, const std::string& digest, int64_t bytes,
                            Producer produce);

  // Drops the record of a file in which a reader has found damage.
  void Distrust(const std::string& name) const { Remove(RecordPath(name)); }

  // Returns the digest of a file outside the cache. It reads the file only once for each `stamp`.
  absl::StatusOr<std::string> DigestOfOutsideFile(const File& file, const std::string& stamp,
                                                  IsWanted is_wanted) const;

  // Evicts files until the cache is within its limit. Call it after releasing entries.
  void Trim() const { MakeRoom(0); }

  int64_t Bytes() const;

 private:
  absl::StatusOr<Entry> Find(const std::string& name, const std::string& digest,
                             IsWanted is_wanted) const;
  absl::StatusOr<File> WriteRecord(const std::string& name, const v1::CacheRecord& record) const;
  Path RecordPath(const std::string& name) const { return records_ / name; }
  void MakeRoom(int64_t bytes) const;

  const DigestStore store_;
  const Path records_;
  const int64_t max_bytes_;
  const Path stored_files_;
};

}  // namespace lockstep
