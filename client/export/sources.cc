#include "client/export/sources.h"

#include <set>

#include "common/formats/manifest.h"

namespace lockstep {
namespace {

void AddWhole(const std::string& name, const v1::Checkpoint::Tensor& tensor,
              ExportSources& sources) {
  sources.tensors[name] = Describe(tensor);
  sources.spans[name] = {{&tensor, 0, Describe(tensor).elements()}};
}

}  // namespace

ExportSources SourcesIn(const v1::Checkpoint& checkpoint, bool as_in_files) {
  const auto by_name = TensorsByName(checkpoint);
  ExportSources sources;
  // These tensors go into others, and do not appear under their own names.
  std::set<std::string_view> converted;
  for (const v1::Checkpoint::Adapter::Layer& layer : checkpoint.adapter().layers())
    converted.insert({layer.a(), layer.b()});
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
  for (const auto& [name, tensor] : by_name) {
    if (!tensor->in_model() || converted.contains(name)) continue;
    AddWhole(tensor->name(), *tensor, sources);
    for (const std::string& alias : tensor->aliases()) AddWhole(alias, *tensor, sources);
  }
  return sources;
}

ExportSources SourcesOfAdapter(const v1::Checkpoint& checkpoint) {
  const auto by_name = TensorsByName(checkpoint);
  ExportSources sources;
  for (const auto& [peft_name, name] : checkpoint.adapter().peft_names())
    AddWhole(peft_name, *by_name.at(name), sources);
  return sources;
}

}  // namespace lockstep
