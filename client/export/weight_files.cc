#include "client/export/weight_files.h"

#include <list>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/export/floats.h"
#include "common/formats/manifest.h"
#include "common/io/json.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {
namespace {

// Where a span of a checkpoint's tensor goes.
struct Destination {
  SourceSpan source;
  AtomicFile* file;
  // The span's first byte in the file, and its dtype there.
  int64_t offset;
  std::string dtype;
};

// For each tensor that does not fit in its exported dtype, words that give one such value.
using Overflows = std::map<std::string, std::string>;

absl::Status WriteElements(const Destination& target, int64_t first, std::string_view bytes,
                           Merger* merger, Overflows& overflows) {
  const v1::Checkpoint::Tensor& tensor = *target.source.tensor;
  std::string merged;
  if (merger != nullptr && merger->Changes(tensor.name())) {
    ASSIGN_OR_RETURN(merged, merger->Merge(tensor, first, bytes));
    bytes = merged;
  }
  const int64_t at = target.offset + (first - target.source.offset) * ElementBytes(target.dtype);
  if (tensor.dtype() == target.dtype) return target.file->WriteAt(at, bytes);
  const auto converted = ConvertFloats(bytes, tensor.dtype(), target.dtype);
  if (converted.ok()) return target.file->WriteAt(at, *converted);
  overflows.try_emplace(tensor.name(), converted.status().message());
  return absl::OkStatus();
}

absl::Status CheckNoOverflow(const Overflows& overflows) {
  if (overflows.empty()) return absl::OkStatus();
  std::vector<std::string> lines;
  for (const auto& [name, words] : overflows) lines.push_back(absl::StrCat(name, " ", words));
  return BadInput("--dtype would make finite values infinite; choose a dtype with a wider range, ",
                  "or --exclude those tensors:\n  ", BoundedList(lines, "\n  "));
}

absl::Status WriteIndex(const WeightFiles& layout, const Path& folder) {
  if (layout.size() == 1) return absl::OkStatus();
  Json index;
  int64_t total = 0;
  for (const auto& [file, tensors] : layout) {
    for (const auto& [name, tensor] : tensors) {
      index["weight_map"][name] = file;
      total += tensor.bytes();
    }
  }
  index["metadata"]["total_size"] = total;
  return WriteFile(folder / kIndexFile, index.dump(2) + "\n");
}

}  // namespace

WeightFiles SplitIntoFiles(const StoredTensors& tensors, int64_t max_file_bytes) {
  std::vector<StoredTensors> parts(1);
  int64_t filled = 0;
  for (const auto& [name, tensor] : tensors) {
    if (filled > 0 && tensor.bytes() > max_file_bytes - filled) {
      parts.emplace_back();
      filled = 0;
    }
    parts.back()[name] = tensor;
    filled += tensor.bytes();
  }
  if (parts.size() == 1) return {{kWholeFile, parts[0]}};
  WeightFiles layout;
  for (size_t i = 0; i < parts.size(); ++i) {
    layout[absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, parts.size())] = parts[i];
  }
  return layout;
}

absl::Status WriteWeights(CheckpointReader& reader, const ExportSources& sources, Merger* merger,
                          WeightFiles layout, const Path& folder,
                          absl::FunctionRef<absl::Status()> before_commit) {
  std::list<AtomicFile> files;
  Overflows overflows;
  WantedSpans wanted;
  for (auto& [file_name, tensors] : layout) {
    ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder / file_name));
    RETURN_IF_ERROR(file.WriteAt(0, LayOutSafetensors(tensors)));
    files.push_back(std::move(file));
    for (const auto& [name, tensor] : tensors) {
      int64_t offset = tensor.offset;
      for (const SourceSpan& span : sources.spans.at(name)) {
        const Destination target = {span, &files.back(), offset, tensor.dtype};
        const auto write = [target, merger, &overflows](int64_t first, std::string_view bytes) {
          return WriteElements(target, first, bytes, merger, overflows);
        };
        wanted.emplace(span.tensor->name(), WantedSpan{span, write});
        offset += span.length * ElementBytes(tensor.dtype);
      }
    }
  }
  RETURN_IF_ERROR(reader.Read(wanted));
  RETURN_IF_ERROR(CheckNoOverflow(overflows));
  RETURN_IF_ERROR(before_commit());
  for (AtomicFile& file : files) RETURN_IF_ERROR(file.Commit());
  return WriteIndex(layout, folder);
}

}  // namespace lockstep
