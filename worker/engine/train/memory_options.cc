#include "worker/engine/train/memory_options.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "common/status.h"
#include "worker/engine/graph/autocast.h"

namespace lockstep {
namespace {

// Lists the modules that contain a parameter and match a glob, from the outermost on.
std::vector<std::string> GroupsOf(const State& state, std::span<const std::string> globs) {
  std::vector<std::string> groups;
  for (size_t end = state.name.find('.'); end != std::string::npos;
       end = state.name.find('.', end + 1)) {
    const std::string module = state.name.substr(0, end);
    const auto matches = [&](const std::string& glob) {
      return fnmatch(glob.c_str(), module.c_str(), 0) == 0;
    };
    if (state.role == State::kParameter && std::ranges::any_of(globs, matches))
      groups.push_back(module);
  }
  return groups;
}

// Keeps each parameter all-gathered from the first unit of its innermost group to the last. The
// group "" is the whole model.
void HoldByGroups(const Graph& graph, std::span<const std::string> globs,
                  std::vector<ParameterUse>& uses) {
  std::map<std::string, std::set<int>> units = {
      {"", {0, static_cast<int>(graph.units.size()) - 1}}};
  for (const ParameterUse& use : uses) {
    for (const std::string& group : GroupsOf(graph.state[use.parameter], globs))
      units[group].insert(use.usage.units.begin(), use.usage.units.end());
  }
  for (auto& [parameter, elements, usage] : uses) {
    if (usage.units.empty()) continue;
    const std::vector<std::string> groups = GroupsOf(graph.state[parameter], globs);
    const std::set<int>& span = units[groups.empty() ? "" : groups.back()];
    usage.held.resize(*span.rbegin() - *span.begin() + 1);
    std::iota(usage.held.begin(), usage.held.end(), *span.begin());
    usage.stays_gathered = usage.stays_gathered || groups.empty();
  }
}

// For each value, says whether autocast casts it wherever it is read, directly or through aten::t.
std::vector<bool> AlwaysCast(const Graph& graph) {
  std::vector<bool> is_cast(graph.values, true);
  std::vector<int> reads(graph.values);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    // A transpose with two readers would have their gradients added in 16 bits.
    const bool casts = BaseName(*node) == "t" && !node->results.empty()
                           ? is_cast[node->results[0]] && reads[node->results[0]] == 1
                           : NarrowsArguments(*node);
    for (const ValueId value : ValuesOf(*node)) {
      is_cast[value] = is_cast[value] && casts && !node->op.schema().is_mutable();
      ++reads[value];
    }
  }
  return is_cast;
}

}  // namespace

absl::Status CheckGatherGroups(const Graph& graph, const std::vector<std::string>& globs) {
  for (const std::string& glob : globs) {
    if (std::ranges::any_of(
            graph.state, [&](const State& state) { return !GroupsOf(state, {&glob, 1}).empty(); }))
      continue;
    return BadInput("gather_groups: ", glob,
                    " matches no module that has a parameter; they have names such as ",
                    graph.units[0].name);
  }
  return absl::OkStatus();
}

std::vector<Bucket> BucketsOf(const Graph& graph, const Flow& flow, int ranks,
                              const MemoryOptions& options, bool has_autocast) {
  std::vector<std::vector<int>> readers(graph.state.size());
  for (int unit = 0; unit < std::ssize(flow.units); ++unit) {
    for (const int parameter : flow.units[unit].parameters) readers[parameter].push_back(unit);
  }
  const std::vector<bool> is_cast =
      has_autocast ? AlwaysCast(graph) : std::vector<bool>(graph.values);
  std::vector<ParameterUse> uses;
  for (int index = 0; index < std::ssize(graph.state); ++index) {
    const State& state = graph.state[index];
    if (state.role != State::kParameter) continue;
    const std::vector<int>& units = readers[index];
    uses.push_back(
        {index,
         state.stored_elements(),
         {units, units, state.requires_grad && !units.empty(), !options.reshards,
          is_cast[state.value] && !units.empty() && !c10::isReducedFloatingType(state.dtype),
          static_cast<int>(state.dtype), state.is_stack}});
  }
  if (!options.gather_groups.empty()) HoldByGroups(graph, options.gather_groups, uses);
  return MakeBuckets(uses, ranks, options.bucket_size);
}

}  // namespace lockstep
