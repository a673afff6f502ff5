// A graph is the program of one micro-batch: a list of calls of dispatcher operators. It holds no
// tensor of the model, and no batch size. Change one only through GraphEditor.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/engine/graph/signature.h"
#include "worker/engine/ops/node.h"

namespace lockstep {

// The nodes [begin, end), such as a transformer block, whose parameters are all-gathered together.
// Units come from the model alone, so their boundaries exist on every mesh.
struct Unit {
  std::string name;
  int begin = 0;
  int end = 0;
};

// A layer of a mixture of experts.
struct ExpertLayer {
  std::string module;
  int64_t experts = 0;
};

struct Graph {
  ValueId NewValue() { return values++; }

  // Returns null if the graph has no output of this name.
  const NamedOutput* FindOutput(std::string_view name) const;

  std::vector<Input> inputs;
  std::vector<State> state;
  // In the order in which they run.
  std::vector<Node> nodes;
  std::vector<Unit> units;
  // The number of ValueIds that have been handed out.
  int values = 0;
  // The micro-batch's loss, or -1 until a loss is added. With a `count`, it is a sum, and the
  // step's loss is the sum over all micro-batches divided by their total count. The count must
  // follow from the inputs alone. Without one, the micro-batches' losses are averaged, weighted by
  // their rows.
  ValueId loss = -1;
  std::optional<ValueId> count;
  // Whether the graph takes gradients of its own, and so needs autograd in eval mode too.
  bool differentiates = false;
  // The results of the model itself, for a loss to read. A step returns only the loss.
  std::vector<NamedOutput> outputs = {};
  // Values that follow from the inputs alone, and whose sums over all micro-batches the graph reads
  // through lockstep::total. Each may depend on the sums of those before it.
  std::vector<ValueId> totals = {};
  // The random sites below this number are taken. It is 0 until FixRandomSites has run.
  int64_t random_sites = 0;
  // In eval mode the last unit makes this value, which has two int64 elements: the number of the
  // micro-batch's predictions that are right, and the number of all its predictions.
  std::optional<ValueId> tally = {};
  // The layers that lockstep::note_routing reports on, by its argument `layer`.
  std::vector<ExpertLayer> expert_layers = {};
};

// Whether a node, or any node of a graph, needs all micro-batches at once in training.
bool CouplesTiles(const Node& node);
bool CouplesTiles(const Graph& graph);

// Whether the node is a batch norm that takes its statistics from the rows of a micro-batch.
bool IsTrainingBatchNorm(const Node& node);

// Whether a node of the graph needs all micro-batches at once in eval mode too.
bool GathersRows(const Graph& graph);

// Whether running the graph takes the numbers of rows of the other micro-batches.
bool NeedsBatchRows(const Graph& graph);

// Lists the values that are computed from the inputs before a pass: the totals, and the count.
std::vector<ValueId> CountedValues(const Graph& graph);

// Returns the graph's first node of this kind, or null.
const Node* FindNode(const Graph& graph, OperatorTraits::Kind kind);

// Whether a node of the graph reads the number of documents in the micro-batch.
bool ReadsDocuments(const Graph& graph);

// A random site is a node's identity in the job's stream of random numbers. This gives one to each
// random node that has none. In the first call on a graph it is the node's index, and later calls
// use sites that no node has had. The site is stored in the node's kRandomKey argument, so it stays
// with the node wherever that moves, and passes to a node that takes the argument over.
void FixRandomSites(Graph& graph);

// Returns the random site of a node. A node that has none stands at the site of its index.
int64_t RandomSiteOf(const Graph& graph, int index);

}  // namespace lockstep
