#include "worker/engine/archive/import.h"

#include <algorithm>
#include <set>

#include "common/status.h"
#include "worker/engine/archive/fuse.h"
#include "worker/engine/archive/interface.h"
#include "worker/engine/archive/layouts.h"
#include "worker/engine/archive/mean_loss.h"
#include "worker/engine/archive/units.h"
#include "worker/engine/graph/flow.h"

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

void Redirect(ValueId from, ValueId to, std::vector<Argument>& arguments) {
  for (Argument& argument : arguments) {
    if (argument.value == from) argument.value = to;
    Redirect(from, to, argument.items);
  }
}

// Backward may need the buffer's old value, so the nodes read a copy of it.
absl::Status WriteBack(ValueId buffer, const Argument& update, Graph& graph) {
  ASSIGN_OR_RETURN(Node read, MakeNode("aten::clone", {Argument::Of(buffer)}));
  ASSIGN_OR_RETURN(Node write, MakeNode("aten::copy_", {Argument::Of(buffer), update}));
  read.results = {graph.NewValue()};
  write.records_gradient = false;
  const auto first = std::ranges::find_if(graph.nodes, [&](const Node& node) {
    return std::ranges::count(ValuesOf(node), buffer) > 0;
  });
  for (Node& node : std::span(first, graph.nodes.end()))
    Redirect(buffer, read.results[0], node.arguments);
  graph.nodes.insert(first, std::move(read));
  const auto maker = std::ranges::find_if(graph.nodes, [&](const Node& node) {
    return std::ranges::count(node.results, update.value) > 0;
  });
  graph.nodes.insert(maker == graph.nodes.end() ? maker : maker + 1, std::move(write));
  return absl::OkStatus();
}

// Finds the loss. A graph without in-place operators gives its buffers' new values as outputs.
absl::Status UseOutputs(const Json& module, const std::vector<Argument>& outputs,
                        const Interface& interface, Graph& graph) {
  const Json& specs = module.at("signature").at("output_specs");
  for (size_t i = 0; i < specs.size(); ++i) {
    const Json& spec = specs.at(i);
    if (spec.contains("buffer_mutation")) {
      RETURN_IF_ERROR(WriteBack(interface.state.at(spec["buffer_mutation"].at("buffer_name")),
                                outputs.at(i), graph));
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

absl::Status FindWrittenBuffers(Graph& graph) {
  const Aliases aliases(graph);
  std::set<ValueId> parameters;
  for (State& state : graph.state) {
    const std::vector<int>& writers = aliases.Writers(state.value);
    if (state.role == State::kParameter) parameters.insert(state.value);
    if (writers.empty()) continue;
    if (state.role == State::kParameter) {
      return BadInput(Describe(graph.nodes[writers[0]]), " writes to the parameter ", state.name,
                      "; write to a clone, or make it a buffer");
    }
    state.role = State::kWritten;
  }
  // A parameter shares its storage with the rest of its bucket.
  for (const Node& node : graph.nodes) {
    if (!node.op.schema().name().starts_with("aten::as_strided") ||
        node.arguments[0].kind != Argument::kValue)
      continue;
    if (parameters.contains(aliases.Root(node.arguments[0].value))) {
      return BadInput(Describe(node), " addresses a parameter's storage; apply it to a clone");
    }
  }
  return absl::OkStatus();
}

// Keeps what the loss, its count, the buffers and the assertions need.
void DropDeadNodes(Graph& graph) {
  std::vector<ValueId> wanted = {graph.loss, graph.count.value_or(graph.loss)};
  for (const State& state : graph.state) wanted.push_back(state.value);
  const auto is_assertion = [](const Node& node) {
    return node.op.schema().name().starts_with("aten::_assert");
  };
  for (const Node& node : graph.nodes) {
    if (is_assertion(node)) std::ranges::copy(ValuesOf(node), std::back_inserter(wanted));
  }
  const std::vector<int> slice = Slice(graph, wanted);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (int index = 0; index < std::ssize(nodes); ++index) {
    if (is_assertion(nodes[index]) || std::ranges::binary_search(slice, index)) {
      graph.nodes.push_back(std::move(nodes[index]));
    }
  }
}

// An input that indexes an embedding, or is the target of a loss, can be checked before training.
void BoundInputs(Graph& graph, const RecordedShapes& shapes) {
  static const std::set<std::string_view> kKeepElements = {"aten::view", "aten::reshape",
                                                           "aten::flatten", "aten::to"};
  std::map<ValueId, Input*> origins;
  for (Input& input : graph.inputs) {
    if (!c10::isFloatingType(input.dtype)) origins[input.value] = &input;
  }
  const Aliases aliases(graph);
  const auto origin = [&](const Argument* argument) -> Input* {
    const bool is_input = argument != nullptr && origins.contains(argument->value);
    return is_input && aliases.Writers(argument->value).empty() ? origins[argument->value]
                                                                : nullptr;
  };
  for (const Node& node : graph.nodes) {
    const std::string& name = node.op.schema().name();
    if (kKeepElements.contains(name) && !node.results.empty()) {
      if (Input* input = origin(node.arguments.data())) origins[node.results[0]] = input;
    }
    if (name == "aten::embedding") {
      const auto table = std::ranges::find(graph.state, node.arguments[0].value, &State::value);
      Input* input = origin(FindArgument(node, "indices"));
      if (input == nullptr || table == graph.state.end() || table->shape.empty()) continue;
      input->elements = {0, std::min(input->elements.most, table->shape[0] - 1)};
    }
    const Argument* ignored = FindArgument(node, "ignore_index");
    Input* input = origin(FindArgument(node, "target"));
    if (input == nullptr || ignored == nullptr || ignored->constant != kIgnoredLabel) continue;
    if (const int64_t classes = shapes.FixedSize(node.arguments[0].value, 1); classes > 0) {
      input->elements = {0, std::min(input->elements.most, classes - 1)};
      input->is_label = true;
    }
  }
}

absl::StatusOr<Model> Import(const File& file, at::ScalarType dtype) {
  ASSIGN_OR_RETURN(const Zip zip, Zip::Open(file, "torch.export.save"));
  ASSIGN_OR_RETURN(const Json program, ReadProgram(zip));
  const Json& module = program.at("graph_module");
  Model model;
  Graph& graph = model.graph;
  RecordedShapes shapes;
  ASSIGN_OR_RETURN(const Interface interface, ReadInterface(zip, program, dtype, model, shapes));
  ASSIGN_OR_RETURN(
      const std::vector<Argument> outputs,
      NodeReader(interface.precision, graph, shapes).Read(module.at("graph"), interface.scope));
  RETURN_IF_ERROR(UseOutputs(module, outputs, interface, graph));
  RETURN_IF_ERROR(FindWrittenBuffers(graph));
  DropDeadNodes(graph);
  const auto makes_loss = [&](const Node& node) {
    return std::ranges::count(node.results, graph.loss) > 0;
  };
  if (!shapes.IsFloating(graph.loss) || std::ranges::none_of(graph.nodes, makes_loss) ||
      DataOnlySlice(graph, graph.loss)) {
    return BadInput(
        "its first output must be the loss, a float that is computed from the parameters");
  }
  model.loss_depends_on_cut = !SplitMeanLoss(graph, shapes);
  BoundInputs(graph, shapes);
  Fuse(graph, shapes);
  DropDeadNodes(graph);
  SettleLayouts(graph, shapes);
  CutIntoUnits(graph);
  model.recorded_shapes = std::bind_front(&RecordedShapes::ScaledTo, std::move(shapes));
  return model;
}

}  // namespace

absl::StatusOr<Model> ImportArchive(const File& file, at::ScalarType dtype) {
  try {
    return Import(file, dtype);
  } catch (const c10::Error& error) {
    return BadInput("it is damaged: ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    return BadInput("it is damaged: ", error.what());
  }
}

}  // namespace lockstep
