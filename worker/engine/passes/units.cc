#include "worker/engine/passes/units.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

constexpr size_t kMaxPathDepth = 64;

// Returns "a", "a.b" and "a.b.c" for the path "a.b.c".
std::vector<std::string> Prefixes(const std::string& path) {
  std::vector<std::string> prefixes;
  for (size_t end = 0;
       !path.empty() && end != std::string::npos && prefixes.size() < kMaxPathDepth;) {
    end = path.find('.', end + 1);
    prefixes.push_back(path.substr(0, end));
  }
  return prefixes;
}

// Decides from the sizes of the parameters which modules become units.
class Modules {
 public:
  explicit Modules(const std::vector<State>& state) {
    for (const State& entry : state) {
      if (entry.role != State::kParameter) continue;
      total_ += entry.elements();
      for (const std::string& prefix : Prefixes(entry.name)) elements_[prefix] += entry.elements();
    }
    for (const auto& [path, elements] : elements_) {
      if (!IsBlock(path)) continue;
      for (const std::string& prefix : Prefixes(path)) containers_.insert(prefix);
    }
  }

  // Returns the name of the unit that a module belongs to, or "" for a module that only holds
  // units.
  std::string UnitOf(const std::string& path) const {
    for (const std::string& prefix : Prefixes(path)) {
      const bool is_leaf = !containers_.contains(prefix) && (IsSmall(prefix) || prefix == path);
      if (IsBlock(prefix) || is_leaf) return prefix;
    }
    return "";
  }

 private:
  bool IsSmall(const std::string& path) const {
    return !elements_.contains(path) || 2 * elements_.at(path) <= total_;
  }

  bool IsBlock(const std::string& path) const {
    return std::ranges::all_of(path.substr(path.rfind('.') + 1), absl::ascii_isdigit) &&
           IsSmall(path);
  }

  int64_t total_ = 0;
  std::map<std::string, int64_t> elements_;
  std::set<std::string> containers_;
};

// For each node, says whether a unit may begin there.
std::vector<bool> OpenUnitBoundaries(const Graph& graph, const Aliases& aliases) {
  std::vector<bool> open(graph.nodes.size());
  int closed_through = 0;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    open[index] = index > closed_through;
    for (const ValueId result : graph.nodes[index].results) {
      const std::vector<int>& writers = aliases.Writers(result);
      if (!writers.empty()) closed_through = std::max(closed_through, writers.back());
    }
  }
  return open;
}

// A unit begins where the module changes, if both sides have a parameter.
std::vector<Unit> FindUnits(const Graph& graph, const Aliases& aliases) {
  std::vector<bool> is_parameter(graph.values);
  for (const State& state : graph.state)
    is_parameter[state.value] = state.role == State::kParameter;
  const Modules modules(graph.state);
  const std::vector<bool> open = OpenUnitBoundaries(graph, aliases);

  std::vector<Unit> units(1);
  bool has_parameter = false;
  Unit next;  // The latest span of one module's nodes, from its first open boundary.
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const std::string name = modules.UnitOf(graph.nodes[index].module);
    if (!name.empty() && name != next.name && (open[index] || !has_parameter)) next = {name, index};
    if (std::ranges::none_of(ValuesOf(graph.nodes[index]),
                             [&](ValueId id) { return is_parameter[id]; }))
      continue;
    if (!std::exchange(has_parameter, true)) units[0].name = next.name;
    if (name == next.name && next.name != units.back().name) units.push_back(next);
  }
  for (size_t i = 0; i < units.size(); ++i) {
    units[i].end = i + 1 < units.size() ? units[i + 1].begin : static_cast<int>(graph.nodes.size());
  }
  return units;
}

}  // namespace

void DivideIntoUnits(Graph& graph) {
  const Aliases aliases(graph);
  graph.units = FindUnits(graph, aliases);
  std::vector<size_t> unit_of_node;
  for (size_t unit = 0; unit < graph.units.size(); ++unit)
    unit_of_node.resize(graph.units[unit].end, unit);
  std::map<ValueId, size_t> unit_of_value;
  GraphEditor(graph).Rewrite([&](int index, Node node, GraphEditor& editor) {
    if (aliases.final_writers().contains(index)) {
      const auto maker = unit_of_value.find(aliases.Root(node.arguments[0].value));
      if (maker != unit_of_value.end() && maker->second != unit_of_node[index]) {
        const ValueId copy = graph.NewValue();
        // The copy must pass the gradient on, even if the write itself is not recorded.
        editor.Append("aten::clone", {node.arguments[0]}, {copy}).records_gradient = true;
        node.arguments[0] = Argument::Of(copy);
      }
    }
    for (const ValueId result : node.results) unit_of_value[result] = unit_of_node[index];
    editor.Append(std::move(node));
  });
}

}  // namespace lockstep
