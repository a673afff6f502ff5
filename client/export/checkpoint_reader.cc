#include "client/export/checkpoint_reader.h"

#include <fcntl.h>

#include <algorithm>
#include <vector>

#include "client/export/floats.h"
#include "client/signal_catcher.h"
#include "common/formats/manifest.h"
#include "common/status.h"

namespace lockstep {
namespace {

// Consecutive elements of a wanted span that are consecutive in a file too.
struct StoredRange {
  const WantedSpan* wanted;
  // The first element's index in its tensor, and its position in the file in bytes.
  int64_t first;
  int64_t position;
  int64_t elements;
  std::string_view dtype;
};

absl::Status PassRange(const File& file, const StoredRange& range) {
  const v1::Checkpoint::Tensor& tensor = *range.wanted->source.tensor;
  const int64_t size = ElementBytes(range.dtype);
  int64_t next = range.first;
  // A stream passes whole MiBs and then the rest, so it never divides an element.
  return file.Stream(range.position, range.elements * size, [&](std::string_view bytes) {
    RETURN_IF_ERROR(SignalCatcher::Check());
    const int64_t first = std::exchange(next, next + std::ssize(bytes) / size);
    if (range.dtype == tensor.dtype()) return range.wanted->take(first, bytes);
    if (!IsFloat(range.dtype) || !IsFloat(tensor.dtype())) {
      return BadInput(tensor.name(), " is ", range.dtype, " in its file, but ", tensor.dtype(),
                      " in the model; export the adapter, and merge it with PEFT");
    }
    const auto converted = ConvertFloats(bytes, range.dtype, tensor.dtype());
    return converted.ok() ? range.wanted->take(first, *converted)
                          : Within(tensor.name(), converted.status());
  });
}

absl::Status PassPieces(const v1::Checkpoint::Shard& shard, const File& file,
                        const WantedSpans& wanted) {
  ASSIGN_OR_RETURN(const StoredTensors entries, ReadSafetensorsHeader(file));
  for (const v1::Checkpoint::Piece& piece : shard.pieces()) {
    const auto entry = entries.find(piece.tensor());
    for (auto [next, end] = wanted.equal_range(piece.tensor()); next != end; ++next) {
      const SourceSpan& source = next->second.source;
      const StoredTensor saved = Describe(*source.tensor);
      if (entry == entries.end() || entry->second.dtype != saved.dtype ||
          entry->second.elements() != piece.length()) {
        return absl::DataLossError(absl::StrCat("it lacks its piece of ", piece.tensor()));
      }
      const Stripe stripe = StripeOf(piece, saved.elements());
      const int64_t first = std::max(piece.offset(), stripe.Before(source.offset));
      const int64_t last =
          std::min(piece.offset() + piece.length(), stripe.Before(source.offset + source.length));
      for (const Stripe::Span span : stripe.Spans(first, last - first)) {
        const int64_t position =
            entry->second.offset + (span.in_slice - piece.offset()) * ElementBytes(saved.dtype);
        RETURN_IF_ERROR(
            PassRange(file, {&next->second, span.in_tensor, position, span.length, saved.dtype}));
      }
    }
  }
  return absl::OkStatus();
}

// The wanted ranges of each input file, by its path and member.
std::map<std::pair<std::string, std::string>, std::vector<StoredRange>> RangesInInputs(
    const v1::Checkpoint& checkpoint, const WantedSpans& wanted) {
  std::map<std::pair<std::string, std::string>, std::vector<StoredRange>> ranges;
  for (const v1::Checkpoint::FrozenTensor& frozen : checkpoint.frozen_tensors()) {
    for (auto [next, end] = wanted.equal_range(frozen.tensor().name()); next != end; ++next) {
      const SourceSpan& source = next->second.source;
      int64_t start = 0;
      for (const v1::Checkpoint::FrozenTensor::Extent& extent : frozen.extents()) {
        const int64_t first = std::max(start, source.offset);
        const int64_t last = std::min(start + extent.elements(), source.offset + source.length);
        if (first < last) {
          const int64_t position = extent.offset() + (first - start) * ElementBytes(extent.dtype());
          ranges[{extent.path(), extent.member()}].push_back(
              {&next->second, first, position, last - first, extent.dtype()});
        }
        start += extent.elements();
      }
    }
  }
  return ranges;
}

}  // namespace

absl::StatusOr<File> CheckpointReader::Download(const v1::LocateFileRequest& source) {
  const Path path = folder_ / (".shard-" + RandomHex());
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDWR | O_CREAT | O_EXCL));
  Remove(path);
  int64_t size = 0;
  RETURN_IF_ERROR(connection_.Download(source, [&](std::string_view bytes) {
    return file.WriteAt(std::exchange(size, size + std::ssize(bytes)), bytes);
  }));
  return file;
}

absl::StatusOr<File> CheckpointReader::Fetch(const v1::Checkpoint::Shard& shard) {
  v1::LocateFileRequest source;
  source.set_digest(shard.digest());
  source.set_checkpoint_id(checkpoint_.id());
  return Download(source);
}

absl::StatusOr<File> CheckpointReader::FetchInput(const std::string& path,
                                                  const std::string& member) {
  const std::string name = member.empty() ? path : (Path(path) / member).string();
  const auto input = std::ranges::find_if(job_.inputs(), [&](const v1::InputFile& one) {
    return one.path() == path && one.member() == member;
  });
  if (input == job_.inputs().end()) {
    return BadInput("--merge needs ", name, ", which the coordinator does not store; export the ",
                    "adapter, and merge it with PEFT's merge_and_unload");
  }
  v1::LocateFileRequest source;
  source.set_digest(input->digest());
  source.set_team(job_.team());
  absl::StatusOr<File> file = Download(source);
  if (!absl::IsDataLoss(file.status())) return file;
  return absl::FailedPreconditionError(
      absl::StrCat("cannot read the base model's ", name, ": ", file.status().message(),
                   "; export the adapter, and merge it with PEFT's merge_and_unload"));
}

absl::Status CheckpointReader::ReadFrozen(const WantedSpans& wanted) {
  for (const auto& [input, ranges] : RangesInInputs(checkpoint_, wanted)) {
    ASSIGN_OR_RETURN(const File file, FetchInput(input.first, input.second));
    for (const StoredRange& range : ranges) RETURN_IF_ERROR(PassRange(file, range));
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::Read(const WantedSpans& wanted) {
  for (const v1::Checkpoint::Shard& shard : checkpoint_.shards()) {
    const auto is_wanted = [&](const auto& piece) { return wanted.contains(piece.tensor()); };
    if (std::ranges::none_of(shard.pieces(), is_wanted)) continue;
    ASSIGN_OR_RETURN(const File file, Fetch(shard));
    RETURN_IF_ERROR(Within("shard " + shard.digest(), PassPieces(shard, file, wanted)));
  }
  return ReadFrozen(wanted);
}

}  // namespace lockstep
