#include "worker/restore_point.h"

#include <fcntl.h>

#include "common/formats/blocks.h"
#include "common/io/digest.h"
#include "common/io/digest_store.h"
#include "common/status.h"

namespace lockstep {
namespace {

// Checks a shard on shared storage as far as the ranks' own checks do not reach.
absl::Status CheckSharedShard(const v1::Checkpoint::Shard& shard, const Path& path) {
  if (!shard.has_blocks()) return VerifyFile(path, shard.digest());
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  if (size == shard.blocks().file_bytes()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(path.string(), " has ", size, " bytes, not ", shard.blocks().file_bytes()));
}

// Joins neighbouring blocks into ranges for one request each.
std::vector<FileClient::Range> RangesOf(const v1::BlockChecksums& sums,
                                        std::span<const int64_t> blocks,
                                        const std::vector<bool>& has_block) {
  std::vector<FileClient::Range> ranges;
  for (const int64_t block : blocks) {
    if (has_block.at(block)) continue;
    const int64_t offset = block * sums.block_bytes();
    if (ranges.empty() || ranges.back().offset + ranges.back().size != offset ||
        ranges.back().size >= FileClient::kPartBytes)
      ranges.push_back({offset, 0});
    ranges.back().size += std::min(sums.block_bytes(), sums.file_bytes() - offset);
  }
  return ranges;
}

}  // namespace

RestorePoint::RestorePoint(StorageLink& link, v1::RestorePoint point, Path folder)
    : link_(link),
      point_(std::move(point)),
      folder_(std::move(folder)),
      copies_(manifest().shards_size()) {}

absl::StatusOr<Path> RestorePoint::Fetch(int shard, std::span<const int64_t> blocks) {
  Copy& copy = copies_.at(shard);
  const v1::Checkpoint::Shard& stored = manifest().shards(shard);
  RETURN_IF_ERROR(CheckDigest(stored.digest()));
  const Path path =
      (is_on_shared_storage() ? Path(point_.folder()) : folder_ / absl::StrCat(shard)) /
      stored.digest();
  const absl::MutexLock lock(copy.mutex);
  if (!copy.exists) {
    RETURN_IF_ERROR(Create(stored, path));
    copy.exists = true;
    copy.has_block.assign(stored.blocks().crc32c_size(), is_on_shared_storage());
  }
  absl::Status fetched = FetchBlocks(stored, blocks, path, copy);
  // Bytes may also be damaged on their way, so a checkpoint is given up only at the second try.
  if (absl::IsDataLoss(fetched)) fetched = FetchBlocks(stored, blocks, path, copy);
  RETURN_IF_ERROR(fetched);
  return path;
}

absl::Status RestorePoint::Create(const v1::Checkpoint::Shard& shard, const Path& path) {
  if (is_on_shared_storage()) {
    const absl::Status checked = CheckSharedShard(shard, path);
    return IsLostFile(checked) ? absl::DataLossError(checked.message()) : checked;
  }
  RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  if (shard.has_blocks()) return File::Open(path, O_WRONLY | O_CREAT).status();
  return DigestStore(path.parent_path()).Put(shard.digest(), [&](ByteSink sink) {
    return link_.files().Download(SourceOf(shard), sink);
  });
}

absl::Status RestorePoint::FetchBlocks(const v1::Checkpoint::Shard& shard,
                                       std::span<const int64_t> blocks, const Path& path,
                                       Copy& copy) {
  const v1::BlockChecksums& sums = shard.blocks();
  const std::vector<FileClient::Range> ranges = RangesOf(sums, blocks, copy.has_block);
  if (ranges.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_WRONLY));
  const auto keep = [&](FileClient::Range range, std::string_view bytes) {
    const int64_t first = range.offset / sums.block_bytes();
    if (std::ssize(bytes) != range.size || !MatchChecksums(sums, first, bytes)) {
      return absl::DataLossError(absl::StrCat(shard.digest(),
                                              " does not have its checksum in bytes ", range.offset,
                                              " to ", range.offset + range.size));
    }
    RETURN_IF_ERROR(file.WriteAt(range.offset, bytes));
    std::fill_n(copy.has_block.begin() + first, (range.size - 1) / sums.block_bytes() + 1, true);
    return absl::OkStatus();
  };
  const absl::Status read = link_.files().Read(SourceOf(shard), ranges, keep);
  const bool is_lost = absl::IsNotFound(read) || absl::IsOutOfRange(read);
  return is_lost ? absl::DataLossError(read.message()) : read;
}

v1::LocateFileRequest RestorePoint::SourceOf(const v1::Checkpoint::Shard& shard) const {
  v1::LocateFileRequest source;
  source.set_digest(shard.digest());
  source.set_checkpoint_id(manifest().id());
  return source;
}

}  // namespace lockstep
