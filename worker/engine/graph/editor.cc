#include "worker/engine/graph/editor.h"

#include <utility>

namespace lockstep {
namespace {

void ReplaceReadsIn(std::vector<Argument>& arguments,
                    const std::function<ValueId(ValueId)>& replacement) {
  for (Argument& argument : arguments) {
    if (argument.kind == Argument::kValue) argument.value = replacement(argument.value);
    ReplaceReadsIn(argument.items, replacement);
  }
}

}  // namespace

ValueId GraphEditor::AddInput(Input input) {
  input.value = graph_.NewValue();
  return graph_.inputs.emplace_back(std::move(input)).value;
}

ValueId GraphEditor::AddState(State state) {
  state.value = graph_.NewValue();
  return graph_.state.emplace_back(std::move(state)).value;
}

void GraphEditor::BeginUnit(std::string name) {
  const int end = static_cast<int>(graph_.nodes.size());
  graph_.units.push_back({std::move(name), graph_.units.empty() ? 0 : end, end});
}

Node& GraphEditor::Append(Node node) {
  graph_.nodes.push_back(std::move(node));
  if (!graph_.units.empty()) graph_.units.back().end = static_cast<int>(graph_.nodes.size());
  return graph_.nodes.back();
}

Node& GraphEditor::Append(std::string_view op, std::vector<Argument> arguments,
                          std::vector<ValueId> results) {
  Node& node = Append(Make(op, std::move(arguments), {}));
  node.results = std::move(results);
  return node;
}

Argument GraphEditor::Call(std::string_view op, std::vector<Argument> positional,
                           NamedArguments named) {
  return Argument::Of(CallForList(1, op, std::move(positional), std::move(named))[0]);
}

std::vector<ValueId> GraphEditor::CallForList(int count, std::string_view op,
                                              std::vector<Argument> positional,
                                              NamedArguments named) {
  Node& node = Append(Make(op, std::move(positional), std::move(named)));
  for (int i = 0; i < count; ++i) node.results.push_back(graph_.NewValue());
  return node.results;
}

void GraphEditor::Rewrite(const std::function<void(int, Node, GraphEditor&)>& replace) {
  std::vector<Node> nodes = std::exchange(graph_.nodes, {});
  const std::vector<Unit> units = std::exchange(graph_.units, {});
  int index = 0;
  const auto replace_until = [&](int end) {
    for (; index < end; ++index) {
      GraphEditor editor = For(nodes[index]);
      replace(index, std::move(nodes[index]), editor);
    }
  };
  for (const Unit& unit : units) {
    BeginUnit(unit.name);
    replace_until(unit.end);
  }
  replace_until(static_cast<int>(nodes.size()));
  if (graph_.random_sites > 0) FixRandomSites(graph_);
}

void GraphEditor::RemoveIf(const std::function<bool(int)>& is_removed) {
  Rewrite([&](int index, Node node, GraphEditor& editor) {
    if (!is_removed(index)) editor.Append(std::move(node));
  });
}

Node GraphEditor::Make(std::string_view op, std::vector<Argument> positional,
                       NamedArguments named) const {
  Node node = MakeNode(op, std::move(positional), std::move(named)).value();
  node.module = attributes_.module;
  node.source = attributes_.source;
  node.records_gradient = attributes_.records_gradient;
  node.follows_autocast = attributes_.follows_autocast;
  node.is_eval_only = attributes_.is_eval_only;
  return node;
}

void ReplaceCall(Node& node, std::string_view op, std::vector<Argument> arguments) {
  Node other = MakeNode(op, std::move(arguments)).value();
  node.op = other.op;
  node.arguments = std::move(other.arguments);
}

void ReplaceReads(Node& node, const std::function<ValueId(ValueId)>& replacement) {
  ReplaceReadsIn(node.arguments, replacement);
}

void ReplaceSize(Argument& sizes, size_t index, int64_t size) {
  SizeAt(sizes, index) = Argument::Constant(size);
}

Argument& SizeAt(Argument& sizes, size_t index) {
  if (sizes.kind != Argument::kList) {
    const std::vector<int64_t> numbers = sizes.constant.toIntVector();
    sizes = Argument::List({});
    for (const int64_t number : numbers) sizes.items.push_back(Argument::Constant(number));
  }
  return sizes.items.at(index);
}

}  // namespace lockstep
