// A model is a graph: one data tile's program of dispatcher operator calls. It holds no tensor of
// the model, and no batch size.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

#include "worker/engine/graph/signature.h"
#include "worker/engine/mesh/moves.h"

namespace lockstep {

struct Argument {
  enum Kind : uint8_t {
    kConstant,
    kValue,
    kList,
    kDevice,     // The rank's device.
    kTraining,   // True, but false in eval mode.
    kStep,       // From 1.
    kFirstRow,   // Of the tile, within the batch.
    kDocuments,  // Of the tile; see attention.h.
    kRandomKey,  // Where the node and the tile stand in the random stream; see operators.h.
  };

  static Argument Constant(c10::IValue constant) {
    return {.kind = kConstant, .constant = std::move(constant)};
  }
  static Argument Of(ValueId value) { return {.kind = kValue, .value = value}; }
  static Argument List(std::vector<Argument> items) {
    return {.kind = kList, .items = std::move(items)};
  }

  Kind kind = kConstant;
  c10::IValue constant = {};
  ValueId value = -1;
  std::vector<Argument> items = {};
};

// The directions in which a data tile is cut further.
enum CutAxis : uint8_t { kTensorCut, kSpatialCut };

struct Node {
  c10::OperatorHandle op;
  // One for each of the schema's.
  std::vector<Argument> arguments;
  // The operator's returns, with each list among them spread out.
  std::vector<ValueId> results = {};
  bool records_gradient = true;
  // If not, it runs in the type of its arguments under any precision.
  bool follows_autocast = true;
  // The path of the module that it belongs to, and for an archive the user's source line.
  std::string module = {};
  std::string source = {};
  // For lockstep::move, which the partition inserts.
  Move move = {};
  CutAxis axis = kTensorCut;
};

// Consecutive nodes, such as a transformer block. Units come from the model alone, and their
// borders exist on every mesh.
struct Unit {
  std::string name;
  int begin = 0;
  int end = 0;
};

struct Graph {
  ValueId NewValue() { return values++; }

  std::vector<Input> inputs;
  std::vector<State> state;
  std::vector<Node> nodes;
  std::vector<Unit> units;
  int values = 0;
  // With a count, the loss is a sum, and the step's loss is the tiles' sum over their count. The
  // count must follow from the inputs alone. Without one, the tiles' losses are weighted by rows.
  ValueId loss = -1;
  std::optional<ValueId> count;
  // Whether it takes gradients of its own, and so needs autograd in eval mode too.
  bool differentiates = false;
};

// "add" for aten::add_.Tensor: without namespace, overload or the mark of a write in place.
std::string_view BaseName(const Node& node);

// Whether a node, or any of a graph, needs all data tiles at once in training.
bool CouplesTiles(const Node& node);
bool CouplesTiles(const Graph& graph);

// The values that an argument or a node reads.
std::vector<ValueId> ValuesOf(const Argument& argument);
std::vector<ValueId> ValuesOf(const Node& node);

// "aten::add.Tensor in model.layers.0 (model.py:12)".
std::string Describe(const Node& node);

}  // namespace lockstep
