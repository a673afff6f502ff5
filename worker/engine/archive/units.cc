#include "worker/engine/archive/units.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "worker/engine/archive/emitter.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

constexpr size_t kMaxPathDepth = 64;

// "a", "a.b" and "a.b.c" for the last.
std::vector<std::string> Prefixes(const std::string& path) {
  std::vector<std::string> prefixes;
  for (size_t end = 0;
       !path.empty() && end != std::string::npos && prefixes.size() < kMaxPathDepth;) {
    end = path.find('.', end + 1);
    prefixes.push_back(path.substr(0, end));
  }
  return prefixes;
}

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

  // The unit that a module belongs to; empty for one that only holds units.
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

// For each node, whether a unit may begin there.
std::vector<bool> OpenBorders(const Graph& graph, const Aliases& aliases) {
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
  const std::vector<bool> open = OpenBorders(graph, aliases);

  std::vector<Unit> units(1);
  bool has_parameter = false;
  Unit next;  // The latest run of one module's nodes, from its first open border.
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

void CutIntoUnits(Graph& graph) {
  const Aliases aliases(graph);
  graph.units = FindUnits(graph, aliases);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::map<ValueId, const Unit*> makers;
  for (Unit& unit : graph.units) {
    const int begin = std::exchange(unit.begin, static_cast<int>(graph.nodes.size()));
    for (int index = begin; index < unit.end; ++index) {
      Node& node = nodes[index];
      if (aliases.final_writers().contains(index)) {
        const auto maker = makers.find(aliases.Root(node.arguments[0].value));
        if (maker != makers.end() && maker->second != &unit) {
          Node origin = node;
          origin.records_gradient = true;
          node.arguments[0] = Emitter(graph, origin).Call("aten::clone", {node.arguments[0]});
        }
      }
      for (const ValueId result : node.results) makers[result] = &unit;
      graph.nodes.push_back(std::move(node));
    }
    unit.end = static_cast<int>(graph.nodes.size());
  }
}

}  // namespace lockstep
