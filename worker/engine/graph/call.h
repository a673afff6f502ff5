// Making a node from an operator's name, and running it.
#pragma once

#include <array>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/graph/graph.h"
#include "worker/engine/mesh/tiles.h"

namespace lockstep {

using NamedArguments = std::map<std::string, Argument, std::less<>>;

// `name` is such as "aten::add.Tensor". Arguments that are not given take the schema's defaults.
// The node has no results yet.
absl::StatusOr<Node> MakeNode(std::string_view name, std::vector<Argument> positional,
                              NamedArguments named = {});

// The node's argument of this name in the schema, or null.
Argument* FindArgument(Node& node, std::string_view name);
const Argument* FindArgument(const Node& node, std::string_view name);

// Whether a node takes random numbers in training mode, unlike a dropout that is switched off.
bool DrawsInTraining(const Node& node);

// What differs from one run of a graph to the next, besides its values.
struct TileContext {
  c10::Device device = c10::kCPU;
  bool training = true;
  uint64_t seed = 0;
  int64_t step = 0;
  // The tile's rows of the batch.
  int64_t first_row = 0;
  int64_t rows = 1;
  // By CutAxis.
  std::array<Slices, 2> slices = {};
  const DataTiles* tiles = nullptr;
  // The 16-bit type of autocast, if it is on.
  std::optional<c10::ScalarType> autocast = {};
  // From CountDocuments.
  int64_t documents = 0;
};

// By ValueId.
using Values = std::vector<c10::IValue>;

// Runs a node at random site `site`, in the current gradient mode.
void Call(const Node& node, int site, const TileContext& context, Values& values);

// Runs node `index` with eager autograd. An exception names the node.
void RunNode(const Graph& graph, int index, const TileContext& context, Values& values);

struct TileValues {
  TileContext context;
  Values values;
};

// The same for several tiles. If the node couples them, they must be all of the rank's.
void RunNode(const Graph& graph, int index, std::span<TileValues> tiles);

}  // namespace lockstep
