// The one way to write and to change a graph.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace lockstep {

// What an editor puts on the nodes that it makes. The fields are those of Node.
struct NodeAttributes {
  static NodeAttributes Of(const Node& node) {
    return {node.module, node.source, node.records_gradient, node.follows_autocast,
            node.is_eval_only};
  }

  std::string module = {};
  std::string source = {};
  bool records_gradient = true;
  bool follows_autocast = true;
  bool is_eval_only = false;
};

// Adds nodes at the end of a graph, or rewrites its nodes one by one. Whatever is inserted or
// removed, every other node keeps its unit and its random site, and every value keeps its id.
//
// An editor is a cheap handle: it keeps no state but its attributes, so several may be in use on
// one graph. A call that fits no schema is a bug of the caller, and throws.
class GraphEditor {
 public:
  // `graph` must outlive the editor.
  explicit GraphEditor(Graph& graph, NodeAttributes attributes = {})
      : graph_(graph), attributes_(std::move(attributes)) {}

  // Returns an editor whose nodes stand in for `origin`: they get its module, source and modes.
  GraphEditor For(const Node& origin) const {
    return GraphEditor(graph_, NodeAttributes::Of(origin));
  }

  // These give the input or the tensor a new value, and return that.
  ValueId AddInput(Input input);
  ValueId AddState(State state);

  // Starts a unit, which takes the nodes that are appended from here on. The first unit also takes
  // all nodes before it.
  void BeginUnit(std::string name);

  // Appends a node as it is. The returned reference is valid until the next node is appended.
  Node& Append(Node node);
  // Appends a call whose results are the given values.
  Node& Append(std::string_view op, std::vector<Argument> arguments, std::vector<ValueId> results);
  // Appends a call, and returns its one result, which is a new value.
  Argument Call(std::string_view op, std::vector<Argument> positional, NamedArguments named = {});
  // Appends a call, and returns its `count` results, which are new values.
  std::vector<ValueId> CallForList(int count, std::string_view op, std::vector<Argument> positional,
                                   NamedArguments named = {});
  // Makes `value` the one result of the last node, so that the readers of `value` read that.
  void Yield(ValueId value) { graph_.nodes.back().results = {value}; }

  // Takes all nodes out of the graph, and hands them to `replace` in order, each with its old index
  // and an editor For it. Whatever `replace` appends takes the node's place in the node's unit: the
  // node itself, other nodes, or nothing. Meanwhile the graph holds only the nodes appended so far.
  // If the graph's random sites are fixed, new random nodes get unused ones.
  void Rewrite(const std::function<void(int index, Node node, GraphEditor& editor)>& replace);

  // Removes the nodes whose index satisfies the predicate.
  void RemoveIf(const std::function<bool(int index)>& is_removed);

 private:
  Node Make(std::string_view op, std::vector<Argument> positional, NamedArguments named) const;

  Graph& graph_;
  NodeAttributes attributes_;
};

// The next three functions change one node where it stands.

// Makes the node call another operator. It keeps its results and its attributes.
void ReplaceCall(Node& node, std::string_view op, std::vector<Argument> arguments);

// Makes the node read `replacement(value)` wherever it reads `value`.
void ReplaceReads(Node& node, const std::function<ValueId(ValueId value)>& replacement);

// Replaces one item of an argument that is a list of sizes.
void ReplaceSize(Argument& sizes, size_t index, int64_t size);
// Returns that item, for a change of any kind.
Argument& SizeAt(Argument& sizes, size_t index);

}  // namespace lockstep
