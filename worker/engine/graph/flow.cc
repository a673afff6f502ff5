#include "worker/engine/graph/flow.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <span>

namespace lockstep {
namespace {

// The schemas of norms leave out that they write their running statistics in training mode.
bool WritesUndeclared(const Node& node, const c10::Argument& argument) {
  const auto follows_mode = [](const Argument& flag) { return flag.kind == Argument::kTraining; };
  return (argument.name() == "running_mean" || argument.name() == "running_var") &&
         std::ranges::any_of(node.arguments, follows_mode);
}

// Finds the last node that reads each value. The state, the loss and the tally are read after all
// nodes.
std::vector<int> LastReads(const Graph& graph) {
  std::vector<int> last(graph.values, -1);
  const int end = static_cast<int>(graph.nodes.size());
  for (int index = 0; index < end; ++index) {
    for (const ValueId value : graph.nodes[index].results) last[value] = index;
    for (const ValueId value : ValuesOf(graph.nodes[index])) last[value] = index;
  }
  for (const State& state : graph.state) last[state.value] = end;
  if (graph.loss >= 0) last.at(graph.loss) = end;
  if (graph.tally) last.at(*graph.tally) = end;
  return last;
}

bool HoldsTensors(const c10::TypePtr& type) {
  return type->kind() == c10::TensorType::Kind ||
         std::ranges::any_of(type->containedTypes(), HoldsTensors);
}

}  // namespace

Aliases::Aliases(const Graph& graph) : parents_(graph.values), writers_(graph.values) {
  std::iota(parents_.begin(), parents_.end(), 0);
  // The entry of a root covers all values that have joined its alias set so far.
  std::vector<int> last_reads = LastReads(graph);
  std::vector<std::pair<int, ValueId>> writes;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    for (size_t i = 0; i < node.arguments.size(); ++i) {
      const c10::Argument& declared = node.op.schema().arguments()[i];
      const c10::AliasInfo* alias = declared.alias_info();
      const bool is_written = alias != nullptr && alias->isWrite();
      if (is_written && i == 0 && node.arguments[0].kind == Argument::kValue &&
          last_reads[Root(node.arguments[0].value)] <= index) {
        final_writers_.insert(index);
        continue;
      }
      for (const ValueId value : ValuesOf(node.arguments[i])) {
        if (is_written || WritesUndeclared(node, declared)) writes.emplace_back(index, value);
        if (alias == nullptr && !(i == 0 && node.op.traits().aliases_undeclared)) continue;
        for (const ValueId result : node.results) {
          const auto [early, late] = std::minmax({Root(value), Root(result)});
          parents_[late] = early;
          last_reads[early] = std::max(last_reads[early], last_reads[late]);
        }
      }
    }
  }
  for (const auto& [index, value] : writes) writers_[Root(value)].push_back(index);
}

ValueId Aliases::Root(ValueId value) const {
  while (parents_[value] != value) value = parents_[value];
  return value;
}

bool KeepsHistoryUnrecorded(const Node& node) {
  return !node.records_gradient && node.op.schema().is_mutable() && node.results.size() == 1 &&
         node.arguments[0].kind == Argument::kValue;
}

std::vector<bool> OverwrittenValues(const Graph& graph) {
  const Aliases aliases(graph);
  std::set<ValueId> roots;
  for (const int writer : aliases.final_writers())
    roots.insert(aliases.Root(graph.nodes[writer].arguments[0].value));
  std::vector<bool> overwritten(graph.values);
  for (ValueId value = 0; value < graph.values; ++value)
    overwritten[value] = !aliases.Writers(value).empty() || roots.contains(aliases.Root(value));
  return overwritten;
}

GradientReach::GradientReach(const Graph& graph) : aliases_(graph), graph_values_(graph.values) {
  for (const State& state : graph.state) {
    if (state.role == State::kParameter && state.requires_grad) reached_.insert(state.value);
  }
}

bool GradientReach::Reaches(ValueId value) const {
  return reached_.contains(value) ||
         (value < graph_values_ && reached_sets_.contains(aliases_.Root(value)));
}

bool GradientReach::Visit(const Node& node, const Values& shapes) {
  const bool has_backward =
      node.op.Is(OperatorTraits::Kind::kWatch) ||
      (node.records_gradient &&
       std::ranges::any_of(ValuesOf(node), [&](ValueId value) { return Reaches(value); }));
  if (KeepsHistoryUnrecorded(node) && Reaches(node.arguments[0].value))
    reached_.insert(node.results[0]);
  if (!has_backward || node.op.Is(OperatorTraits::Kind::kDetach)) return has_backward;

  const auto is_differentiable = [&](ValueId value) {
    if (value >= std::ssize(shapes) || !shapes[value].isTensor()) return true;
    return shapes[value].toTensor().is_floating_point() || shapes[value].toTensor().is_complex();
  };
  const c10::FunctionSchema& schema = node.op.schema();
  if (std::ranges::any_of(schema.returns(), HoldsTensors, &c10::Argument::type))
    std::ranges::copy_if(node.results, std::inserter(reached_, reached_.end()), is_differentiable);
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias == nullptr || !alias->isWrite()) continue;
    for (const ValueId written : ValuesOf(node.arguments[i])) {
      if (written < graph_values_ && is_differentiable(written))
        reached_sets_.insert(aliases_.Root(written));
    }
  }
  return true;
}

std::vector<int> Slice(const Graph& graph, const std::vector<ValueId>& values) {
  const Aliases aliases(graph);
  std::vector<bool> needed(graph.values);
  std::set<int> writers;
  const auto need = [&](ValueId wanted) {
    needed[wanted] = true;
    writers.insert(aliases.Writers(wanted).begin(), aliases.Writers(wanted).end());
  };
  std::ranges::for_each(values, need);
  std::vector<int> slice;
  for (int index = static_cast<int>(graph.nodes.size()) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    const auto is_needed = [&](ValueId result) { return needed[result]; };
    if (std::ranges::none_of(node.results, is_needed) && !writers.contains(index)) continue;
    slice.push_back(index);
    std::ranges::for_each(ValuesOf(node), need);
  }
  std::ranges::reverse(slice);
  return slice;
}

std::optional<std::vector<int>> DataOnlySlice(const Graph& graph, ValueId value) {
  std::vector<bool> changes(graph.values);
  for (const State& state : graph.state) changes[state.value] = state.role != State::kConstant;
  std::vector<int> slice = Slice(graph, {value});
  for (const int index : slice) {
    for (const ValueId read : ValuesOf(graph.nodes[index])) {
      if (changes[read]) return std::nullopt;
    }
  }
  return slice;
}

std::vector<ValueId> Flow::Crossing(int unit) const {
  std::set<ValueId> wanted = {loss};
  for (const UnitFlow& later : std::span(units).subspan(unit))
    wanted.insert(later.inputs.begin(), later.inputs.end());
  std::vector<ValueId> crossing;
  for (const UnitFlow& earlier : std::span(units).first(unit)) {
    std::ranges::copy_if(earlier.outputs, std::back_inserter(crossing),
                         [&](ValueId id) { return wanted.contains(id); });
  }
  return crossing;
}

Flow::Flow(const Graph& graph)
    : loss(graph.loss), last_reads(graph.nodes.size()), is_overwritten(OverwrittenValues(graph)) {
  constexpr int kNone = -1;
  std::vector<int> parameter_of(graph.values, kNone);
  for (int index = 0; index < std::ssize(graph.state); ++index) {
    const State& state = graph.state[index];
    if (state.role == State::kParameter) parameter_of[state.value] = index;
  }
  std::vector<int> maker(graph.values, kNone);
  std::vector<std::set<ValueId>> outputs(graph.units.size());
  for (int unit = 0; unit < std::ssize(graph.units); ++unit) {
    std::set<ValueId> inputs;
    std::set<int> parameters;
    std::set<ValueId> reads;
    for (int index = graph.units[unit].begin; index < graph.units[unit].end; ++index) {
      for (const ValueId value : ValuesOf(graph.nodes[index])) {
        if (parameter_of[value] != kNone) parameters.insert(parameter_of[value]);
        if (parameter_of[value] == kNone && maker[value] != unit) reads.insert(value);
        if (maker[value] == kNone || maker[value] == unit) continue;
        inputs.insert(value);
        outputs[maker[value]].insert(value);
      }
      for (const ValueId value : graph.nodes[index].results) maker[value] = unit;
    }
    units.push_back({{inputs.begin(), inputs.end()},
                     {},
                     {parameters.begin(), parameters.end()},
                     {reads.begin(), reads.end()}});
  }
  outputs.at(maker.at(graph.loss)).insert(graph.loss);
  for (size_t unit = 0; unit < units.size(); ++unit) {
    units[unit].outputs.assign(outputs[unit].begin(), outputs[unit].end());
  }
  const std::vector<int> last = LastReads(graph);
  for (ValueId value = 0; value < graph.values; ++value) {
    if (maker[value] != kNone && value != graph.loss && value != graph.tally)
      last_reads[last[value]].push_back(value);
  }
}

}  // namespace lockstep
