#include "worker/engine/models/file_tensors.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "common/status.h"
#include "worker/engine/models/weight_names.h"

namespace lockstep {
namespace {

// Consecutive elements of an entry of the weights, which are also consecutive in a model's tensor.
struct TensorPart {
  std::string entry;
  SavedTensor source;
  int64_t first = 0;  // Within `source`.
  int64_t length = 0;
};

// The parts of one tensor, by the index of their first element in it.
using TensorParts = std::map<int64_t, TensorPart>;

bool CoverAll(const TensorParts& parts, int64_t elements) {
  int64_t covered = 0;
  for (const auto& [offset, part] : parts) {
    if (offset != covered) return false;
    covered += part.length;
  }
  return !parts.empty() && covered == elements;
}

absl::StatusOr<at::Tensor> ReadParts(const TensorParts& parts, int64_t first, int64_t count) {
  std::vector<at::Tensor> pieces;
  const int64_t end = first + count;
  for (auto next = std::prev(parts.upper_bound(first)); first < end; ++next) {
    const auto& [offset, part] = *next;
    const int64_t length = std::min(end, offset + part.length) - first;
    ASSIGN_OR_RETURN(pieces.emplace_back(), part.source.read(part.first + first - offset, length));
    first += length;
  }
  return pieces.size() == 1 ? pieces[0] : at::cat(pieces);
}

std::vector<Extent> ExtentsOf(const TensorParts& parts) {
  std::vector<Extent> extents;
  for (const auto& [offset, part] : parts) {
    if (part.source.extents.size() != 1) return {};
    StoredTensor& stored = extents.emplace_back(part.source.extents[0]).stored;
    stored.offset += part.first * ElementBytes(stored.dtype);
    stored.shape = {part.length};
  }
  return extents;
}

std::map<std::string, TensorParts> FindParts(const Weights& weights,
                                             const std::vector<FileTensor>& file_tensors) {
  std::map<std::string, std::string> entries;
  for (const auto& [name, tensor] : weights) entries[WithoutWrappers(name)] = name;
  std::map<std::string, TensorParts> parts;
  for (const FileTensor& wanted : file_tensors) {
    const auto entry = entries.find(wanted.name);
    if (entry == entries.end() || weights.at(entry->second).stored.shape != wanted.shape) continue;
    int64_t first = 0;
    for (const FileTensor::Span& span : wanted.spans) {
      parts[span.tensor][span.offset] = {entry->second, weights.at(entry->second), first,
                                         span.length};
      first += span.length;
    }
  }
  return parts;
}

}  // namespace

Weights ConvertFileTensors(Weights weights, const Model& model) {
  if (!model.transformers_class) return weights;
  std::map<std::string, TensorParts> all =
      FindParts(weights, model.transformers_class->file_tensors);
  Weights converted;
  for (const State& state : model.graph.state) {
    TensorParts& parts = all[state.name];
    if (!CoverAll(parts, state.elements())) continue;
    for (const auto& [offset, part] : parts) weights.erase(part.entry);
    SavedTensor& tensor = converted[state.name] = parts.begin()->second.source;
    tensor.stored.shape = state.shape;
    tensor.extents = ExtentsOf(parts);
    tensor.read = std::bind_front(ReadParts, std::move(parts));
  }
  converted.merge(weights);
  return converted;
}

}  // namespace lockstep
