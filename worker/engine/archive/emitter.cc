#include "worker/engine/archive/emitter.h"

namespace lockstep {

const Argument& Emitter::operator[](std::string_view name) const {
  const Argument* argument = FindArgument(origin_, name);
  TORCH_CHECK(argument != nullptr, Describe(origin_), " has no argument ", name);
  return *argument;
}

Argument Emitter::Call(std::string_view op, std::vector<Argument> positional,
                       NamedArguments named) {
  Node& node =
      graph_.nodes.emplace_back(MakeNode(op, std::move(positional), std::move(named)).value());
  node.records_gradient = origin_.records_gradient;
  node.module = origin_.module;
  node.source = origin_.source;
  return Argument::Of(node.results.emplace_back(graph_.NewValue()));
}

}  // namespace lockstep
