#include "worker/engine/tuning/lora.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "common/errors.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/engine/graph/editor.h"
#include "worker/engine/mesh/random.h"
#include "worker/engine/models/weights.h"

namespace lockstep {
namespace {

// A node that applies the weight of a linear layer.
struct LinearCall {
  int node = 0;
  size_t input_argument = 0;
  int weight = 0;              // The index in the state.
  bool is_transposed = false;  // Whether the weight is in × out.
};

// A glob may leave out the start of a path.
bool NamesModule(const std::string& glob, const std::string& path) {
  return fnmatch(glob.c_str(), path.c_str(), 0) == 0 ||
         fnmatch(("*." + glob).c_str(), path.c_str(), 0) == 0;
}

std::vector<std::string> NamesOf(const State& state) {
  std::vector<std::string> names = state.aliases;
  names.push_back(state.name);
  return names;
}

std::string ParentOf(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

bool LiesIn(const std::set<std::string>& modules, std::string name) {
  while (!name.empty() && !modules.contains(name)) name = ParentOf(name);
  return !name.empty();
}

std::vector<LinearCall> FindLinearCalls(const Model& model) {
  const Graph& graph = model.graph;
  // Maps a value to the parameter that it holds, and to whether it holds its transpose.
  std::map<ValueId, std::pair<int, bool>> matrices;
  for (int index = 0; index < std::ssize(graph.state); ++index) {
    const State& state = graph.state[index];
    if (state.role == State::kParameter && state.shape.size() == 2)
      matrices[state.value] = {index, false};
  }
  std::vector<LinearCall> calls;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const std::string_view name = BaseName(node);
    if ((name == "t" || name == "numpy_T" || name == "mT") &&
        matrices.contains(node.arguments[0].value)) {
      const auto [weight, is_transposed] = matrices[node.arguments[0].value];
      matrices[node.results.at(0)] = {weight, !is_transposed};
    }
    const std::optional<OperatorTraits::Weight>& use = node.op.traits().weight;
    if (!use || !node.op.Is(OperatorTraits::Kind::kMatrixProduct) ||
        !matrices.contains(node.arguments[use->argument].value) ||
        (model.is_imported() && !model.linear_layers.contains(node.module)))
      continue;
    const auto [weight, is_transposed] = matrices[node.arguments[use->argument].value];
    if (std::ranges::count(NamesOf(graph.state[weight]), node.module + ".weight") > 0)
      calls.push_back({index, use->argument - 1, weight, is_transposed != (use->output_dim == 1)});
  }
  return calls;
}

// Returns the modules that train in full.
absl::StatusOr<std::set<std::string>> ChooseTrained(const LoraSettings& settings,
                                                    const Model& model) {
  std::set<std::string> modules;
  for (const State& state : model.graph.state) {
    for (const std::string& name : state.is_saved ? NamesOf(state) : std::vector<std::string>()) {
      for (std::string path = ParentOf(name); !path.empty(); path = ParentOf(path))
        modules.insert(path);
    }
  }
  std::set<std::string> trained;
  const auto add = [&](const std::string& glob) {
    return std::ranges::count_if(modules, [&](const std::string& path) {
      return NamesModule(glob, path) && (trained.insert(path), true);
    });
  };
  for (const std::string& glob : settings.spec.also_train()) {
    if (add(glob) > 0) continue;
    std::vector<std::string> outer;
    std::ranges::copy_if(modules, std::back_inserter(outer),
                         [](const std::string& path) { return std::ranges::count(path, '.') < 2; });
    return BadInput("also_train: ", glob, " matches no module that has a tensor; the outer ones ",
                    "are ", BoundedList(outer));
  }
  if (const std::optional<TransformersClass>& made = model.transformers_class) {
    for (const std::string& name : made->fresh) trained.insert(ParentOf(name));
    // PEFT expects these in the adapter of every sequence classifier.
    if (made->task == "SEQUENCE_CLASSIFICATION")
      std::ranges::for_each(std::array{"*classifier", "*score"}, add);
  }
  for (const auto& [name, tensor] : settings.initial) {
    if (modules.contains(ParentOf(name))) trained.insert(ParentOf(name));
  }
  if (trained.contains(""))
    return BadInput("a tensor that starts fresh lies in no module, so PEFT could not load it");
  // A tied weight trains under all of its names.
  for (const State& state : model.graph.state) {
    const std::vector<std::string> names = NamesOf(state);
    if (std::ranges::none_of(names, std::bind_front(LiesIn, trained))) continue;
    for (const std::string& name : names) {
      if (!LiesIn(trained, name)) trained.insert(ParentOf(name));
    }
  }
  const std::set<std::string> all = trained;
  std::erase_if(trained, [&](const std::string& path) { return LiesIn(all, ParentOf(path)); });
  return trained;
}

// Leaves the calls that get an adapter in `calls`.
absl::Status ChooseCalls(const LoraSettings& settings, const std::set<std::string>& trained,
                         const Graph& graph, std::vector<LinearCall>& calls) {
  if (calls.empty()) return BadInput("the model has no linear layer");
  const auto module = [&](const LinearCall& call) { return graph.nodes[call.node].module; };
  const std::string example = module(calls[0]);
  const int head = calls.back().weight;
  const auto& globs = settings.spec.targets();
  std::set<std::string> used;
  std::erase_if(calls, [&](const LinearCall& call) {
    if (settings.spec.has_from()) return !settings.initial.contains(module(call) + kLoraA);
    if (LiesIn(trained, module(call))) return true;
    if (globs.empty()) return call.weight == head || !graph.state[call.weight].aliases.empty();
    return std::ranges::count_if(globs, [&](const std::string& glob) {
             return NamesModule(glob, module(call)) && (used.insert(glob), true);
           }) == 0;
  });

  Errors errors;
  for (const std::string& glob : globs) {
    if (used.contains(glob)) continue;
    errors.Add("targets: ", glob, " matches no linear layer outside also_train; they have names ",
               "such as ", example, "; leave targets out for all of them, and list other modules ",
               "under also_train");
  }
  for (const LinearCall& call : calls) {
    const State& weight = graph.state[call.weight];
    if (!weight.aliases.empty()) {
      errors.Add(module(call), " shares its weight, ", weight.name,
                 ", so its adapter could not be merged; list it under also_train instead");
    } else if (LiesIn(trained, module(call))) {
      errors.Add(module(call), " has an adapter, and would train in full too; remove also_train");
    }
  }
  if (calls.empty() && errors.status().ok()) {
    errors.Add(settings.spec.has_from() ? "the folder has an adapter for none of the model's layers"
                                        : "no layer is left for an adapter; give targets",
               ", such as ", example);
  }
  return errors.status();
}

Adapter::Layer AddMatrices(const LinearCall& call, int64_t rank, Model& model) {
  Graph& graph = model.graph;
  const State weight = graph.state[call.weight];
  const std::string& module = graph.nodes[call.node].module;
  const auto add = [&](const char* suffix, const std::vector<int64_t>& shape, InitialValue value) {
    const ValueId id = GraphEditor(graph).AddState(
        {.name = module + suffix, .dtype = weight.dtype, .shape = shape});
    model.initial.push_back(std::move(value));
    if (model.is_imported())
      model.recorded_shapes.Record(id, {weight.dtype, {{shape[0]}, {shape[1]}}, {shape[1], 1}});
    return static_cast<int>(graph.state.size()) - 1;
  };
  const std::vector<int64_t> down = {rank, weight.shape[call.is_transposed ? 0 : 1]};
  const int a = add(kLoraA, down, DefaultUniform(down));
  const int b = add(kLoraB, {weight.shape[call.is_transposed ? 1 : 0], rank}, 0.0);
  return {module, call.weight, a, b, call.is_transposed};
}

// Appends the layer's own node and its adapter, whose sum takes the place of the node's result.
void AppendAdapted(Node node, const LinearCall& call, const Adapter::Layer& layer, double scale,
                   double dropout, Model& model) {
  Graph& graph = model.graph;
  NodeAttributes attributes = NodeAttributes::Of(node);
  attributes.module += kAdapterModule;
  GraphEditor editor(graph, attributes);
  const ValueId result = std::exchange(node.results.at(0), graph.NewValue());
  const Argument base = Argument::Of(node.results[0]);
  Argument x = node.arguments[call.input_argument];
  editor.Append(std::move(node));

  const auto shaped = [&](const Argument& value, ValueId like, int64_t width) {
    model.recorded_shapes.CopyWithWidth(like, value.value, width);
    return value;
  };
  const State& a = graph.state[layer.a];
  const State& b = graph.state[layer.b];
  shaped(base, result, b.shape[0]);
  if (dropout > 0) {
    x = shaped(editor.Call("lockstep::dropout", {x,
                                                 Argument::Constant(dropout),
                                                 {.kind = Argument::kTraining},
                                                 Argument::Constant(false),
                                                 {.kind = Argument::kRandomKey}}),
               x.value, a.shape[1]);
  }
  x = shaped(editor.Call("aten::linear", {x, Argument::Of(a.value)}), result, a.shape[0]);
  x = shaped(editor.Call("aten::mul.Scalar", {x, Argument::Constant(scale)}), result, a.shape[0]);
  x = shaped(editor.Call("aten::linear", {x, Argument::Of(b.value)}), result, b.shape[0]);
  editor.Append("aten::add.Tensor", {base, x}, {result});
}

}  // namespace

absl::Status AddAdapter(const LoraSettings& settings, Model& model) {
  Graph& graph = model.graph;
  ASSIGN_OR_RETURN(const std::set<std::string> trained, ChooseTrained(settings, model));
  std::vector<LinearCall> calls = FindLinearCalls(model);
  RETURN_IF_ERROR(ChooseCalls(settings, trained, graph, calls));

  const double rank = settings.spec.rank();
  Adapter adapter;
  adapter.scale = settings.spec.alpha() / (settings.is_rank_stabilised ? std::sqrt(rank) : rank);
  adapter.is_fresh = !settings.spec.has_from();
  adapter.dtype = graph.state[calls[0].weight].dtype;
  for (int index = 0; index < std::ssize(graph.state); ++index) {
    State& state = graph.state[index];
    const bool trains = state.is_saved && LiesIn(trained, state.name);
    state.requires_grad = trains && state.role == State::kParameter;
    for (const std::string& name : trains ? NamesOf(state) : std::vector<std::string>())
      adapter.peft_names[kPeftPrefix + name] = index;
  }

  // A layer that runs several times has one adapter.
  std::map<int, size_t> layers;
  std::map<int, LinearCall> by_node;
  for (const LinearCall& call : calls) {
    by_node[call.node] = call;
    if (!layers.try_emplace(call.weight, adapter.layers.size()).second) continue;
    const Adapter::Layer& layer =
        adapter.layers.emplace_back(AddMatrices(call, settings.spec.rank(), model));
    for (const int index : {layer.a, layer.b})
      adapter.peft_names[kPeftPrefix + graph.state[index].name] = index;
  }
  GraphEditor(graph).Rewrite([&](int index, Node node, GraphEditor& editor) {
    const auto call = by_node.find(index);
    if (call == by_node.end()) {
      editor.Append(std::move(node));
      return;
    }
    AppendAdapted(std::move(node), call->second, adapter.layers[layers[call->second.weight]],
                  adapter.scale, settings.spec.dropout(), model);
  });
  adapter.config_json = PeftConfig(settings, adapter, trained, model);
  model.adapter = std::move(adapter);
  return absl::OkStatus();
}

absl::Status UseAdapterWeights(const LoraSettings& settings, Model& model) {
  if (!settings.spec.has_from()) return absl::OkStatus();
  const std::vector<State>& state = model.graph.state;
  const Adapter& adapter = model.adapter.value();
  constexpr std::string_view kUntied =
      ", which the model ties; merge that adapter with PEFT, and start from the merged model";
  Errors errors;
  std::vector<bool> leave(state.size(), true);
  for (const auto& [name, index] : adapter.peft_names) {
    const std::vector<std::string> names = NamesOf(state[index]);
    const auto stored = std::ranges::count_if(
        names, [&](const std::string& one) { return settings.initial.contains(one); });
    leave[index] = stored == 0;
    if (stored > 0 && stored < std::ssize(names))
      errors.Add("it trains only some of ", BoundedList(names), kUntied);
  }
  for (const Adapter::Layer& layer : adapter.layers) {
    if (leave[layer.b]) errors.Add("it lacks ", state[layer.b].name);
  }
  ASSIGN_OR_RETURN(const std::optional<std::string> broken, FindBrokenTie(settings.initial, model));
  if (broken) errors.Add("it has different values for ", *broken, kUntied);

  const Unmatched unmatched = UseWeights(settings.initial, leave, /*all_buffers=*/false, model);
  if (!unmatched.unused.empty()) {
    errors.Add("the model has no linear layer or tensor for ", BoundedList(unmatched.unused),
               absl::StrContains(unmatched.unused[0], ".base_layer.")
                   ? "; save the adapter with save_embedding_layers=False"
                   : "");
  }
  if (!unmatched.misfits.empty()) errors.Add(BoundedList(unmatched.misfits));
  return Within(settings.spec.from() + " does not fit the model", errors.status());
}

}  // namespace lockstep
