// A node is one call of a dispatcher operator, with arguments that are constants or values of a
// graph.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/mesh/moves.h"
#include "worker/engine/ops/traits.h"
#include "worker/engine/ops/values.h"

namespace lockstep {

struct Argument {
  // The kinds after kList are filled in each time that the node runs.
  enum Kind : uint8_t {
    kConstant,
    kValue,
    kList,
    kDevice,     // The rank's device.
    kTraining,   // True in training mode, and false in eval mode.
    kStep,       // The number of the step, from 1.
    kFirstRow,   // The index of the micro-batch's first row within the batch.
    kRows,       // The number of rows in the micro-batch.
    kBatchRows,  // The number of rows in the whole batch.
    kTotal,      // The whole batch's value of the graph's total whose index is `constant`.
    kDocuments,  // The number of documents in the micro-batch; see attention.h.
    // The number of the micro-batch's `labels` that are targets, less those of the first column. It
    // is -1 where the host has not counted them.
    kNextTokens,
    // The `place` of a random operator; see operators.h. Once the node has a random site,
    // `constant` holds the list that RandomPlace takes as `site`.
    kRandomKey,
    // These convert `items[0]`, the size of a dim that holds rows of tokens, between the whole
    // value's and that of the context slice whose number is `constant`. A size of -1 stays.
    kSizeOfSlice,
    kSizeOfWhole,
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

// An operator of the dispatcher together with its traits, so that a step looks nothing up.
class OperatorWithTraits : public c10::OperatorHandle {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  OperatorWithTraits(const c10::OperatorHandle& handle)
      : c10::OperatorHandle(handle), traits_(&TraitsOf(handle.operator_name().name)) {}

  const OperatorTraits& traits() const { return *traits_; }
  bool Is(OperatorTraits::Kind kind) const { return traits_->kind == kind; }

 private:
  const OperatorTraits* traits_;
};

// The axes along which a micro-batch's work is cut further.
enum CutAxis : uint8_t { kTensorCut, kSpatialCut };

// Says where the rows of a batch lie in a tensor: along `dim`, which goes through all of them
// `repeats` times. Each row may take several consecutive indices, as after flatten(0, 1).
struct RowPlace {
  // The `dim` of a tensor that has no rows, and is the same in every micro-batch.
  static constexpr int64_t kNowhere = -1;

  int64_t dim = 0;
  int64_t repeats = 1;

  bool operator==(const RowPlace&) const = default;
};

struct Node {
  OperatorWithTraits op;
  // Holds one argument for each that the schema declares.
  std::vector<Argument> arguments;
  // Holds one value for each result of the operator, and for each item of a result that is a list.
  std::vector<ValueId> results = {};
  // If false, the node runs as under torch.no_grad.
  bool records_gradient = true;
  // If false, the node runs in the dtype of its arguments whatever the job's precision is.
  bool follows_autocast = true;
  // If true, the node runs only in eval mode, and its results are None in training.
  bool is_eval_only = false;
  // The path of the module that the node belongs to, such as "model.layers.0.mlp".
  std::string module = {};
  // The user's source line, for a node from an archive.
  std::string source = {};
  // For a random operator or a batch norm, says where the rows lie in its first argument.
  RowPlace rows = {};
  // For lockstep::move, which the partition inserts, these say which move it is and along what.
  Move move = {};
  CutAxis axis = kTensorCut;
};

using NamedArguments = std::map<std::string, Argument, std::less<>>;

// Makes a node that has no results yet. `name` is such as "aten::add.Tensor". Arguments that are
// not given take the schema's defaults.
//   InvalidArgument: the operator does not exist, or the arguments do not fit its schema.
absl::StatusOr<Node> MakeNode(std::string_view name, std::vector<Argument> positional,
                              NamedArguments named = {});

// Returns the argument that has this name in the node's schema, or null if there is none.
Argument* FindArgument(Node& node, std::string_view name);
const Argument* FindArgument(const Node& node, std::string_view name);
// Like FindArgument, but throws if there is none.
const Argument& ArgumentNamed(const Node& node, std::string_view name);

// Reads a constant list of integers, however the argument spells it. One integer counts as a list
// of one. Returns nothing for null, and for any other argument.
std::optional<std::vector<int64_t>> ConstantInts(const Argument* argument);

// Reads a constant setting, such as a convolution's "stride", for one spatial dim. A single number
// holds for all dims.
std::optional<int64_t> SettingAt(const Node& node, std::string_view name, int64_t spatial_dim);

// The dims of a node's weight that index the features of its output and of its input.
struct WeightDims {
  int64_t output;
  int64_t input;
};
// The node's traits must have a `weight`.
WeightDims WeightDimsOf(const Node& node);

// Lists the values that an argument or a node reads, in order and with repeats.
std::vector<ValueId> ValuesOf(const Argument& argument);
std::vector<ValueId> ValuesOf(const Node& node);

// Returns the operator's name without its namespace, its overload or the underscore that marks a
// write in place: "add" for aten::add_.Tensor.
std::string_view BaseName(const Node& node);

// Whether the node takes random numbers in training mode. A dropout that is switched off, by its
// probability or by its `train` flag, takes none.
bool DrawsInTraining(const Node& node);

// Names a node for users: "aten::add.Tensor in model.layers.0 (model.py:12)".
std::string Describe(const Node& node);

}  // namespace lockstep
