#include "common/spec/local_file.h"

#include "common/status.h"
#include "common/version.h"

namespace lockstep {
namespace {

// A file in a data root, which must not be written while it is read.
class StampedFile final : public Readable {
 public:
  StampedFile(File file, std::string stamp, DamageHandler on_change)
      : file_(std::move(file)), stamp_(std::move(stamp)), on_change_(std::move(on_change)) {}

  const std::string& name() const override { return file_.name(); }
  absl::StatusOr<int64_t> Size() const override {
    absl::StatusOr<int64_t> size = file_.Size();
    RETURN_IF_ERROR(CheckStamp());
    return size;
  }
  absl::Status ReadAt(int64_t offset, int64_t size, void* destination) const override {
    absl::Status read = file_.ReadAt(offset, size, destination);
    RETURN_IF_ERROR(CheckStamp());
    return read;
  }

 private:
  absl::Status CheckStamp() const {
    ASSIGN_OR_RETURN(const std::string stamp, file_.ModificationStamp());
    if (stamp == stamp_) return absl::OkStatus();
    absl::Status changed = absl::DataLossError(name() + " changed while it was being read");
    on_change_(changed);
    return changed;
  }

  const File file_;
  const std::string stamp_;
  const DamageHandler on_change_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Readable>> OpenLocalFile(const v1::LocalFile& file,
                                                              const DamageHandler& on_damage) {
  ASSIGN_OR_RETURN(File plain, File::OpenToRead(file.location()));
  if (!file.stamp().empty())
    return std::make_shared<const StampedFile>(std::move(plain), file.stamp(), on_damage);
  auto source = std::make_shared<const File>(std::move(plain));
  if (file.record().empty()) return source;
  ASSIGN_OR_RETURN(const File stored, File::OpenToRead(file.record()));
  absl::StatusOr<v1::CacheRecord> record = ReadRecord(stored);
  if (!record.ok()) on_damage(record.status());
  RETURN_IF_ERROR(record.status());
  return std::make_shared<const CheckedFile>(std::move(source),
                                             std::move(*record->mutable_blocks()), on_damage);
}

std::string SerialiseRecord(v1::CacheRecord record) {
  record.set_format_version(kCacheFormatVersion);
  return WithChecksum(record.SerializeAsString());
}

absl::StatusOr<v1::CacheRecord> ReadRecord(const File& file) {
  constexpr int64_t kMaxRecordBytes = 64 << 20;
  const std::string content = file.ReadAll(kMaxRecordBytes).value_or("");
  const std::optional<std::string_view> bytes = WithoutChecksum(content);
  v1::CacheRecord record;
  if (bytes && record.ParseFromString(*bytes) && record.format_version() == kCacheFormatVersion &&
      IsWellFormed(record.blocks()))
    return record;
  return absl::DataLossError("its list of checksums is damaged");
}

std::string TokensMember(const v1::Data& data) {
  return absl::StrCat("tokens/", data.tokenizer(), "/", data.has_field() ? data.field() : "text",
                      data.has_tokenizer_folder() ? "/" : "", data.tokenizer_folder());
}

}  // namespace lockstep
