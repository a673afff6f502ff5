// Runs the nodes of a graph.
#pragma once

#include <array>
#include <span>

#include "worker/engine/graph/graph.h"
#include "worker/engine/mesh/tiles.h"
#include "worker/engine/ops/experts/experts.h"
#include "worker/engine/ops/experts/routing.h"

namespace lockstep {

// Holds what differs from one execution of a graph to the next, besides the graph's values.
struct TileContext {
  c10::Device device = c10::kCPU;
  bool training = true;
  uint64_t seed = 0;
  int64_t step = 0;
  // The rows of the batch that the micro-batch holds.
  int64_t first_row = 0;
  int64_t rows = 1;
  // The slices along each CutAxis, and the ranks that hold them.
  std::array<Slices, 2> slices = {};
  // All micro-batches of the step. Only a node that couples them needs this.
  const DataTiles* tiles = nullptr;
  // The 16-bit dtype of autocast, if autocast is on.
  std::optional<c10::ScalarType> autocast = {};
  // What CountDocuments returns for the micro-batch.
  int64_t documents = 0;
  // The rows of the whole batch, and the sums of the graph's totals. They are set if
  // NeedsBatchRows.
  int64_t batch_rows = 1;
  std::span<const at::Tensor> totals = {};
  // The value of Argument::kNextTokens.
  int64_t next_tokens = -1;
  ExpertPeers experts = {};
  // Each of these is null if the micro-batch is to have no part in it.
  RoutingLog* routing = nullptr;
  BatchLoads* batch_loads = nullptr;
};

// Runs a node in the caller's modes of autograd and autocast, and stores its results in `values`.
// `site` serves as the random site of a node that has none.
void Call(const Node& node, int site, const TileContext& context, Values& values);

// Runs the node `index` for one micro-batch, with eager autograd and in the node's own modes. An
// exception names the node.
void RunNode(const Graph& graph, int index, const TileContext& context, Values& values);

// Runs all nodes for a batch that is a single micro-batch, and so needs no other for its totals.
void RunWholeBatch(const Graph& graph, TileContext context, Values& values);

struct TileValues {
  TileContext context;
  Values values;
};

// Runs the node `index` for several micro-batches. If the node couples micro-batches, `tiles` must
// hold all that the rank has, and the call is collective.
void RunNode(const Graph& graph, int index, std::span<TileValues> tiles);

}  // namespace lockstep
