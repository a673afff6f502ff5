#include "worker/engine/checkpoint/shard_reader.h"

#include <set>

#include "common/status.h"

namespace lockstep {
namespace {

// A shard whose blocks arrive on demand. A read that lacks a block fetches all announced ones too.
class SparseShard final : public Readable {
 public:
  SparseShard(File file, const v1::BlockChecksums& blocks, BlockFetcher fetch)
      : file_(std::move(file)),
        block_bytes_(blocks.block_bytes()),
        fetch_(std::move(fetch)),
        is_fetched_(blocks.crc32c_size()) {}

  const std::string& name() const override { return file_.name(); }
  absl::StatusOr<int64_t> Size() const override { return file_.Size(); }

  void WillRead(int64_t offset, int64_t size) const override {
    const absl::MutexLock lock(mutex_);
    Want(offset, size);
  }

  absl::Status ReadAt(int64_t offset, int64_t size, void* destination) const override {
    const absl::MutexLock lock(mutex_);
    if (Want(offset, size)) {
      RETURN_IF_ERROR(fetch_({wanted_.begin(), wanted_.end()}).status());
      for (const int64_t block : std::exchange(wanted_, {})) is_fetched_[block] = true;
    }
    return file_.ReadAt(offset, size, destination);
  }

 private:
  // Returns whether the range lacks any block.
  bool Want(int64_t offset, int64_t size) const {
    bool lacks_any = false;
    for (int64_t block = offset / block_bytes_; block * block_bytes_ < offset + size; ++block) {
      if (is_fetched_.at(block)) continue;
      wanted_.insert(block);
      lacks_any = true;
    }
    return lacks_any;
  }

  const File file_;
  const int64_t block_bytes_;
  const BlockFetcher fetch_;
  mutable absl::Mutex mutex_;
  mutable std::vector<bool> is_fetched_;
  mutable std::set<int64_t> wanted_;
};

}  // namespace

absl::StatusOr<InputFile> OpenShard(const v1::Checkpoint::Shard& shard, BlockFetcher fetch,
                                    DamageHandler on_damage) {
  ASSIGN_OR_RETURN(const std::string path, fetch({}));
  ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  if (!shard.has_blocks()) return InputFile{path, std::make_shared<const File>(std::move(file))};
  auto sparse = std::make_shared<SparseShard>(std::move(file), shard.blocks(), std::move(fetch));
  return InputFile{
      path, std::make_shared<CheckedFile>(std::move(sparse), shard.blocks(), std::move(on_damage))};
}

}  // namespace lockstep
