#include "worker/engine/archive/import.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/archive/interface.h"
#include "worker/engine/graph/editor.h"

namespace lockstep {
namespace {

constexpr int kSchemaMajor = 8;
absl::StatusOr<Json> ReadProgram(const Zip& zip) {
  if (!zip.Has("models/model.json") || !zip.Has("data/weights/model_weights_config.json")) {
    return BadInput("it is not an archive of torch.export.save from PyTorch 2.9 or later");
  }
  if (zip.Has("byteorder")) {
    ASSIGN_OR_RETURN(const std::string order, zip.ReadAll("byteorder"));
    if (order != "little") return BadInput("it is not little-endian");
  }
  ASSIGN_OR_RETURN(Json program, zip.ReadJson("models/model.json"));
  if (const Json& major = program.at("schema_version").at("major"); major != kSchemaMajor) {
    return BadInput("its schema has version ", major.dump(), ", not ", kSchemaMajor,
                    "; export it with PyTorch 2.10");
  }
  return program;
}

// Copies `update` into `buffer` as soon as it is computed. Backward may need the buffer's old
// value, so the other nodes are made to read a copy of that.
void WriteBack(ValueId buffer, const Argument& update, Graph& graph) {
  const ValueId old_value = graph.NewValue();
  GraphEditor editor(graph);
  bool has_copy = false;
  bool has_write = false;
  const auto copy_once = [&] {
    if (!std::exchange(has_copy, true))
      editor.Append("aten::clone", {Argument::Of(buffer)}, {old_value});
  };
  const auto write_once = [&] {
    if (!std::exchange(has_write, true))
      editor.Append("aten::copy_", {Argument::Of(buffer), update}, {}).records_gradient = false;
  };
  editor.Rewrite([&](int /*index*/, Node node, GraphEditor& /*for_node*/) {
    if (std::ranges::count(ValuesOf(node), buffer) > 0) copy_once();
    ReplaceReads(node, [&](ValueId value) { return value == buffer ? old_value : value; });
    if (std::ranges::count(editor.Append(std::move(node)).results, update.value) > 0) write_once();
  });
  copy_once();
  write_once();
}

// Finds the loss. A graph without in-place operators gives its buffers' new values as outputs.
absl::Status UseOutputs(const Json& module, const std::vector<Argument>& outputs,
                        const Interface& interface, Graph& graph) {
  const Json& specs = module.at("signature").at("output_specs");
  for (size_t i = 0; i < specs.size(); ++i) {
    const Json& spec = specs.at(i);
    if (spec.contains("buffer_mutation")) {
      WriteBack(interface.state.at(spec["buffer_mutation"].at("buffer_name")), outputs.at(i),
                graph);
    } else if (spec.contains("user_output") && graph.loss < 0) {
      const Json& argument = spec["user_output"].at("arg");
      const Json& tensors = module.at("graph").at("tensor_values");
      const auto is_one = [](const Json& size) { return size == Json{{"as_int", 1}}; };
      if (!argument.contains("as_tensor") ||
          !std::ranges::all_of(
              tensors.at(argument["as_tensor"].at("name").get<std::string>()).at("sizes"),
              is_one)) {
        return BadInput(
            "its first output must be the loss, a single number; lockstep.export wraps a model and "
            "a loss");
      }
      graph.loss = outputs.at(i).value;
    } else if (!spec.contains("user_output") && !spec.contains("user_input_mutation")) {
      return BadInput(
          "it returns gradients or writes to a parameter; export the forward pass alone");
    }
  }
  return graph.loss < 0 ? BadInput("it has no output that could be the loss") : absl::OkStatus();
}

absl::StatusOr<Model> Import(const std::shared_ptr<const Readable>& file, at::ScalarType dtype) {
  ASSIGN_OR_RETURN(const Zip zip, Zip::Open(file, "torch.export.save"));
  ASSIGN_OR_RETURN(const Json program, ReadProgram(zip));
  const Json& module = program.at("graph_module");
  Model model;
  Graph& graph = model.graph;
  ASSIGN_OR_RETURN(const ExportNotes notes, ExportNotes::Read(zip));
  ASSIGN_OR_RETURN(const Interface interface, ReadInterface(zip, program, notes, dtype, model));
  NodeReader reader(interface.precision, notes.suspends_autocast(), model);
  ASSIGN_OR_RETURN(const std::vector<Argument> outputs,
                   reader.Read(module.at("graph"), interface.scope, {}));
  RETURN_IF_ERROR(UseOutputs(module, outputs, interface, graph));
  model.size_conditions = program.value("guards_code", std::vector<std::string>());
  RETURN_IF_ERROR(notes.Describe(dtype, model));
  return model;
}

}  // namespace

absl::StatusOr<Model> ImportArchive(const std::shared_ptr<const Readable>& file,
                                    at::ScalarType dtype) {
  try {
    return Import(file, dtype);
  } catch (const c10::Error& error) {
    return BadInput("it is damaged: ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    return BadInput("it is damaged: ", error.what());
  }
}

}  // namespace lockstep
