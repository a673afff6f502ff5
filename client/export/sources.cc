#include "client/export/sources.h"

#include <set>

#include "common/formats/manifest.h"

namespace lockstep {

ExportSources SourcesIn(const v1::Checkpoint& checkpoint, bool as_in_files) {
  std::map<std::string_view, const v1::Checkpoint::Tensor*> by_name;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors())
    by_name[tensor.name()] = &tensor;
  ExportSources sources;
  std::set<std::string_view> converted;
  for (const v1::Checkpoint::FileTensor& stored : checkpoint.file_tensors()) {
    if (!as_in_files) break;
    for (const v1::Checkpoint::FileTensor::Span& span : stored.spans()) {
      const v1::Checkpoint::Tensor* tensor = by_name.at(span.tensor());
      converted.insert(span.tensor());
      sources.tensors[stored.name()] = {tensor->dtype(),
                                        {stored.shape().begin(), stored.shape().end()}};
      sources.spans[stored.name()].push_back({tensor, span.offset(), span.length()});
    }
  }
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    if (!tensor.in_model() || converted.contains(tensor.name())) continue;
    const auto add = [&](const std::string& name) {
      sources.tensors[name] = Describe(tensor);
      sources.spans[name] = {{&tensor, 0, Describe(tensor).elements()}};
    };
    add(tensor.name());
    for (const std::string& alias : tensor.aliases()) add(alias);
  }
  return sources;
}

}  // namespace lockstep
