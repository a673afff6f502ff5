#include "common/formats/blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/io/digest_store.h"
#include "common/status.h"

namespace lockstep {

BlockSummer::BlockSummer(int64_t file_bytes, int64_t most_blocks) {
  int64_t block_bytes = 64 << 10;
  while (block_bytes * most_blocks < file_bytes) block_bytes *= 2;
  blocks_.set_block_bytes(block_bytes);
}

void BlockSummer::Add(std::string_view bytes) {
  while (!bytes.empty()) {
    const int64_t room = blocks_.block_bytes() - blocks_.file_bytes() % blocks_.block_bytes();
    const std::string_view part = bytes.substr(0, room);
    open_block_ = absl::ExtendCrc32c(open_block_, part);
    blocks_.set_file_bytes(blocks_.file_bytes() + std::ssize(part));
    if (std::ssize(part) == room)
      blocks_.add_crc32c(static_cast<uint32_t>(std::exchange(open_block_, absl::crc32c_t{0})));
    bytes.remove_prefix(part.size());
  }
}

v1::BlockChecksums BlockSummer::Finish() {
  if (blocks_.file_bytes() % blocks_.block_bytes() != 0)
    blocks_.add_crc32c(static_cast<uint32_t>(open_block_));
  return std::move(blocks_);
}

bool IsWellFormed(const v1::BlockChecksums& blocks) {
  const int64_t size = blocks.block_bytes();
  return size > 0 && blocks.file_bytes() >= 0 &&
         blocks.crc32c_size() ==
             blocks.file_bytes() / size + (blocks.file_bytes() % size == 0 ? 0 : 1);
}

bool MatchChecksums(const v1::BlockChecksums& blocks, int64_t first, std::string_view bytes) {
  for (auto index = static_cast<int>(first); !bytes.empty(); ++index) {
    const std::string_view block = bytes.substr(0, blocks.block_bytes());
    if (static_cast<uint32_t>(absl::ComputeCrc32c(block)) != blocks.crc32c(index)) return false;
    bytes.remove_prefix(block.size());
  }
  return true;
}

std::string WithChecksum(std::string_view bytes) {
  const auto crc = std::bit_cast<std::array<char, 4>>(absl::ComputeCrc32c(bytes));
  return absl::StrCat(bytes, std::string_view(crc.data(), crc.size()));
}

std::optional<std::string_view> WithoutChecksum(std::string_view content) {
  const std::string_view bytes = content.substr(0, content.size() - sizeof(absl::crc32c_t));
  if (WithChecksum(bytes) != content) return std::nullopt;
  return bytes;
}

absl::Status CheckedFile::ReadAt(int64_t offset, int64_t size, void* destination) const {
  if (size > 0 && (offset < 0 || size > blocks_.file_bytes() - offset))
    return absl::DataLossError(absl::StrCat(name(), " ends early, at byte ", blocks_.file_bytes()));
  const int64_t block_bytes = blocks_.block_bytes();
  for (int64_t done = 0, count = 0; done < size; done += count) {
    char* const target = static_cast<char*>(destination) + done;
    const int64_t index = (offset + done) / block_bytes;
    const int64_t skipped = (offset + done) % block_bytes;
    if (skipped == 0 && size - done >= block_bytes) {
      count = (size - done) / block_bytes * block_bytes;
      RETURN_IF_ERROR(ReadBlocks(index, count, target));
    } else {
      count = std::min(size - done, block_bytes - skipped);
      ASSIGN_OR_RETURN(const std::shared_ptr<const Block> block, ReadBlock(index));
      std::memcpy(target, block->bytes.data() + skipped, count);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckedFile::ReadBlocks(int64_t first, int64_t size, char* destination) const {
  const int64_t offset = first * blocks_.block_bytes();
  absl::Status status = source_->ReadAt(offset, size, destination);
  if (status.ok() && !MatchChecksums(blocks_, first, {destination, static_cast<size_t>(size)})) {
    status = absl::DataLossError(absl::StrCat(name(), " does not have its checksum in bytes ",
                                              offset, " to ", offset + size));
  }
  if (IsLostFile(status) && on_damage_) on_damage_(status);
  return status;
}

absl::StatusOr<std::shared_ptr<const CheckedFile::Block>> CheckedFile::ReadBlock(
    int64_t index) const {
  {
    const absl::MutexLock lock(mutex_);
    if (last_ != nullptr && last_->index == index) return last_;
  }
  const int64_t size =
      std::min(blocks_.block_bytes(), blocks_.file_bytes() - index * blocks_.block_bytes());
  const auto block = std::make_shared<Block>(index, std::string(size, '\0'));
  RETURN_IF_ERROR(ReadBlocks(index, size, block->bytes.data()));
  const absl::MutexLock lock(mutex_);
  return last_ = block;
}

}  // namespace lockstep
