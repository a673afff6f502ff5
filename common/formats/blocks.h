// Block checksums, which let a reader check just the parts of a file that it reads.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/crc/crc32c.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/io/readable.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// Computes the block checksums of bytes that arrive in pieces.
class BlockSummer {
 public:
  // Blocks have 64 KiB, or the least power of two above that which gives a file of `file_bytes` no
  // more than `most_blocks` of them.
  BlockSummer(int64_t file_bytes, int64_t most_blocks);

  void Add(std::string_view bytes);

  // Call it only once.
  v1::BlockChecksums Finish();

 private:
  v1::BlockChecksums blocks_;
  absl::crc32c_t open_block_{0};
};

// Whether there is one checksum for each block of the file.
bool IsWellFormed(const v1::BlockChecksums& blocks);

// Whether `bytes`, which are whole blocks from block number `first` on, have their checksums.
bool MatchChecksums(const v1::BlockChecksums& blocks, int64_t first, std::string_view bytes);

// For a small file that is read whole: returns `bytes` followed by their CRC-32C.
std::string WithChecksum(std::string_view bytes);

// Returns the bytes that WithChecksum was given, or nothing if they are damaged.
std::optional<std::string_view> WithoutChecksum(std::string_view content);

// Is told why a file's bytes cannot be trusted, before the read returns that error.
using DamageHandler = std::function<void(const absl::Status&)>;

// Reads another Readable, and returns DataLoss in place of any bytes whose block lacks its
// checksum.
class CheckedFile final : public Readable {
 public:
  // `blocks` must be well formed. `on_damage` also hears of a file that is cut short or unreadable.
  CheckedFile(std::shared_ptr<const Readable> source, v1::BlockChecksums blocks,
              DamageHandler on_damage = nullptr)
      : source_(std::move(source)), blocks_(std::move(blocks)), on_damage_(std::move(on_damage)) {}

  const std::string& name() const override { return source_->name(); }
  absl::StatusOr<int64_t> Size() const override { return blocks_.file_bytes(); }
  absl::Status ReadAt(int64_t offset, int64_t size, void* destination) const override;
  void WillRead(int64_t offset, int64_t size) const override { source_->WillRead(offset, size); }

 private:
  struct Block {
    int64_t index;
    std::string bytes;
  };

  absl::Status ReadBlocks(int64_t first, int64_t size, char* destination) const;
  absl::StatusOr<std::shared_ptr<const Block>> ReadBlock(int64_t index) const;

  const std::shared_ptr<const Readable> source_;
  const v1::BlockChecksums blocks_;
  const DamageHandler on_damage_;
  mutable absl::Mutex mutex_;
  // The last block of which only a part was read. Small reads mostly follow one another.
  mutable std::shared_ptr<const Block> last_;
};

}  // namespace lockstep
