#include "worker/engine/partition/seeds.h"

#include <set>

#include "common/status.h"
#include "worker/engine/models/globs.h"
#include "worker/engine/ops/experts/experts.h"

namespace lockstep {
namespace {

// Counts the equal parts into which a projection's output is then split, such as a fused query, key
// and value. Each of those parts is sharded on its own.
int64_t PartsOf(const Node& node, const Values& shapes, const std::vector<const Node*>& readers) {
  const auto shape = [&](const Node& maker) {
    const c10::IValue& result = shapes[maker.results.at(0)];
    return result.isTensor() && result.toTensor().dim() > 0 ? result.toTensor().sizes().vec()
                                                            : std::vector<int64_t>{0};
  };
  const int64_t features = shape(node).back();
  for (const Node* next = readers[node.results.at(0)]; next != nullptr && !next->results.empty();
       next = readers[next->results[0]]) {
    if (next->module.ends_with(kAdapterModule)) continue;
    const std::string_view name = BaseName(*next);
    const std::vector<int64_t> sizes = shape(*next);
    const bool is_split = next->op.traits().partition == OperatorTraits::Partition::kSplit;
    if (is_split && sizes.back() * std::ssize(next->results) == features)
      return std::ssize(next->results);
    if (name != "view" && name != "reshape" && name != "unflatten") break;
    if (sizes.back() == features) continue;
    // This matches a view such as [rows, length, 3, heads, size].
    return sizes.size() > 3 && sizes.end()[-3] == 3 &&
                   3 * sizes.end()[-2] * sizes.back() == features
               ? 3
               : 1;
  }
  return 1;
}

// Shards the stacks of lockstep::experts by the experts' inner features.
absl::Status ShardExperts(const Node& node, const State& down, int slices,
                          std::map<ValueId, Cut>& cuts) {
  const int64_t inputs = ArgumentNamed(node, "is_transposed").constant == true ? 1 : 2;
  if (down.shape.at(inputs) < slices) return BadInput("leaves a slice of ", down.name, " empty");
  Cut up = (cuts[down.value] = Cut::Evenly(inputs, down.shape[inputs], slices)).At(3 - inputs);
  const c10::IValue& layout = ArgumentNamed(node, "layout").constant;
  if (layout == "halves") up.parts = 2;
  for (int64_t& border : up.borders) border *= layout == "pairs" ? 2 : 1;
  cuts[node.arguments[kExpertsUp].value] = up;
  if (const ValueId bias = node.arguments[kExpertsUpBias].value; bias >= 0) cuts[bias] = up.At(1);
  return absl::OkStatus();
}

// An adapter's matrix is sharded along the dim that it shares with its layer's weight, and the copy
// of a tensor is sharded as that tensor is.
void ShardFollowers(const Model& model, std::map<ValueId, Cut>& cuts) {
  const std::vector<State>& state = model.graph.state;
  for (const Adapter::Layer& layer : model.adapter.value_or(Adapter()).layers) {
    const auto cut = cuts.find(state[layer.weight].value);
    if (cut == cuts.end()) continue;
    const bool by_outputs = (cut->second.dim == 0) != layer.is_transposed;
    cuts[state[by_outputs ? layer.b : layer.a].value] = cut->second.At(by_outputs ? 0 : 1);
  }
  for (const State& copy : state) {
    if (copy.copy_of && cuts.contains(state[*copy.copy_of].value))
      cuts[copy.value] = cuts[state[*copy.copy_of].value];
  }
}

}  // namespace

std::vector<const Node*> OnlyReaders(const Graph& graph) {
  std::vector<const Node*> readers(graph.values);
  std::vector<bool> is_read(graph.values);
  for (const Node& node : graph.nodes) {
    if (node.op.Is(OperatorTraits::Kind::kSizeQuery) || node.is_eval_only) continue;
    for (const ValueId value : ValuesOf(node)) {
      readers[value] = is_read[value] ? nullptr : &node;
      is_read[value] = true;
    }
  }
  return readers;
}

absl::StatusOr<std::map<ValueId, Cut>> ShardParameters(const Model& model, const Values& shapes,
                                                       int slices) {
  const TensorPlan& plan = model.tensor_plan;
  if (plan.column.empty() && plan.row.empty())
    return BadInput("needs a model.tensor_plan for this model");
  if (plan.heads % slices != 0)
    return BadInput("splits one of the model's ", plan.heads, " key/value heads");
  // Maps a value to the parameter that it holds, and to whether it holds its transpose.
  std::map<ValueId, std::pair<const State*, bool>> parameters;
  for (const State& state : model.graph.state) {
    if (state.role == State::kParameter && !state.copy_of)
      parameters[state.value] = {&state, false};
  }
  for (const Adapter::Layer& layer : model.adapter.value_or(Adapter()).layers) {
    for (const int index : {layer.a, layer.b}) parameters.erase(model.graph.state[index].value);
  }
  std::set<std::string> used;
  const auto names = [&](const std::vector<std::string>& globs, const State& state) {
    return std::ranges::count_if(globs, [&](const std::string& glob) {
             if (!Matches(glob, state) && !Matches(glob + ".weight", state)) return false;
             used.insert(glob);
             return true;
           }) > 0;
  };
  const std::vector<const Node*> readers = OnlyReaders(model.graph);
  std::map<ValueId, Cut> cuts;
  for (const Node& node : model.graph.nodes) {
    if (BaseName(node) == "t" && parameters.contains(node.arguments[0].value)) {
      const auto [state, is_transposed] = parameters[node.arguments[0].value];
      parameters[node.results.at(0)] = {state, !is_transposed};
    }
    if (node.op.Is(OperatorTraits::Kind::kExperts) &&
        parameters.contains(node.arguments[kExpertsUp].value) &&
        parameters.contains(node.arguments[kExpertsDown].value)) {
      const State& up = *parameters[node.arguments[kExpertsUp].value].first;
      const State& down = *parameters[node.arguments[kExpertsDown].value].first;
      if (names(plan.row, up) || names(plan.column, down)) {
        return BadInput("can split experts only with ", up.name, " under column and ", down.name,
                        " under row of model.tensor_plan");
      }
      const bool names_up = names(plan.column, up);
      if (names(plan.row, down) || names_up)
        RETURN_IF_ERROR(ShardExperts(node, down, slices, cuts));
    }
    const std::optional<OperatorTraits::Weight>& use = node.op.traits().weight;
    if (!use || !parameters.contains(node.arguments[use->argument].value)) continue;
    const auto [state, is_transposed] = parameters[node.arguments[use->argument].value];
    const bool is_table = node.op.Is(OperatorTraits::Kind::kEmbedding);
    // A table that is tied to an output matrix is sharded by vocabulary under either name.
    const bool by_row = names(plan.row, *state);
    const bool by_column = names(plan.column, *state) && !(by_row && is_table);
    if ((!by_row && !by_column) || state->shape.size() < 2 || cuts.contains(state->value)) continue;
    if (by_row && by_column && state->aliases.empty())
      return BadInput("finds ", state->name, " under both column and row of model.tensor_plan");
    if (by_column && is_table && !state->aliases.empty()) continue;
    const WeightDims dims = WeightDimsOf(node);
    const int64_t dim = by_column != is_transposed ? dims.output : dims.input;
    if (state->has_unit_rows && dim != 0)
      return BadInput("splits the rows of ", state->name,
                      ", which are normalised; list it under column");
    const int64_t parts = by_column ? PartsOf(node, shapes, readers) : 1;
    if (state->shape[dim] / parts < slices)
      return BadInput("leaves a slice of ", state->name, " empty");
    const Cut& cut = cuts[state->value] = Cut::Evenly(dim, state->shape[dim], slices, parts);
    const ValueId bias = use->bias_argument ? node.arguments[*use->bias_argument].value : -1;
    if (by_column && parameters.contains(bias) &&
        parameters[bias].first->shape == std::vector{cut.size()})
      cuts.emplace(bias, cut.At(0));
  }
  for (const auto* globs : {&plan.column, &plan.row}) {
    for (const std::string& glob : *globs) {
      if (!used.contains(glob) && !plan.is_from_config)
        return BadInput("finds no linear, convolution or embedding weight for ", glob,
                        " of model.tensor_plan");
    }
  }
  ShardFollowers(model, cuts);
  return cuts;
}

absl::StatusOr<Cut> ShardTokens(const Graph& graph, const Values& shapes, int slices) {
  const Input& input = graph.inputs[0];
  const at::Tensor& shape = shapes[input.value].toTensor();
  if (shape.dim() != 2 || shape.is_floating_point())
    return BadInput("needs rows of tokens as the first input, and ", input.name, " is none");
  if (shape.size(1) < slices)
    return BadInput("leaves a slice of the rows of ", shape.size(1), " tokens empty");
  Cut cut = Cut::Evenly(1, shape.size(1), slices);
  cut.is_of_tokens = true;
  return cut;
}

absl::StatusOr<Cut> ShardInput(const Graph& graph, const Values& shapes, int64_t dim, int slabs) {
  const Input& input = graph.inputs[0];
  const at::Tensor& shape = shapes[input.value].toTensor();
  if (dim >= shape.dim())
    return BadInput("cannot split ", input.name, " along dim ", dim,
                    " (cut.spatial_dim), as it has only ", shape.dim(), " dims");
  if (shape.size(dim) < slabs) return BadInput("leaves a slab of ", input.name, " empty");
  return Cut::Evenly(dim, shape.size(dim), slabs);
}

}  // namespace lockstep
