// The table of what the engine knows of operators beyond their schemas and LibTorch's tags.
//
// To teach the engine an operator, give it a row in traits.cc. Other code asks for a trait, and
// names an operator only to match or to write a particular pattern of nodes.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace lockstep {

struct Node;

// The values of a graph, indexed by ValueId. Where only shapes matter, they are meta tensors, and
// a value whose shape is unknown is None.
using Values = std::vector<c10::IValue>;

// An operator with no row in the table has the defaults.
struct OperatorTraits {
  // What the operator is, for those that the engine treats in a way of their own.
  enum class Kind : uint8_t {
    kOther,
    kAssertion,  // Runs for its check, although nothing reads a result of it.
    kAttention,
    kBatchLoads,  // Counts over all micro-batches; see experts/routing.h.
    kBatchNorm,
    kCast,
    kCausalMask,  // Reads the number of documents in the micro-batch, and may return None.
    kClassLoss,   // Compares logits or log-probabilities with class targets.
    kConvolution,
    kDetach,
    kDropout,
    kElementLoss,  // Compares two tensors element by element.
    kEmbedding,
    kExperts,      // Communicates along the expert axis; see experts/experts.h.
    kGatherRows,   // Couples micro-batches in eval mode too.
    kGatherTiles,  // Couples micro-batches, which must therefore run side by side.
    kGradient,     // Differentiates within the forward pass.
    kHead,         // Multiplies by an output matrix in blocks; see head.h.
    kMatrixProduct,
    kMove,         // Communicates between slices; see mesh/moves.h.
    kRandomFill,   // Draws random numbers in eval mode too.
    kRoutingNote,  // Runs for its entry in the RoutingLog.
    kSizeQuery,    // Reads a size of its argument, and none of its elements.
    kTotal,        // Gives one of the graph's totals.
    kUninitialised,
    kWatch,  // Makes a leaf of autograd.
  };

  // What happens to the operator's floats under autocast.
  enum class Autocast : uint8_t {
    kFollowsArguments,    // The result has 16 bits if all arguments have.
    kFollowsFirst,        // The result has the dtype of the first argument.
    kNarrowsArguments,    // Every argument is cast to 16 bits before the kernel, on every device.
    kNarrowsResult,       // The result has 16 bits, but an argument may first be used in fp32.
    kKeepsResultDtype,    // The result has the dtype that it has without autocast.
    kMatchesDestination,  // We cast the sources to the dtype of the tensor that they are put in.
    kSuspended,           // We turn autocast off for the operator in an imported graph.
  };

  // What the backward pass keeps from the forward pass, for the estimate of memory.
  enum class Saves : uint8_t {
    kArguments,  // A view that writes nothing saves nothing, though.
    kNothing,
    kResults,
    kFirstArgument,
    kOtherFactor,  // Each of the first two arguments, if the other one needs a gradient.
    kDropoutMask,
    kLogProbabilities,
    kInputAndIndices,
    kConvolution,
    kAttention,
    kDeltaRule,
    kExperts,
    kHeadBlocks,
  };

  // Names the rule in partition/ that derives the sharding of the results from the arguments'.
  enum class Partition : uint8_t {
    kNone,  // Sharded arguments are all-gathered, unless LibTorch tags the operator as pointwise.
    kAllGathers,  // Sharded arguments are all-gathered by design, so no warning is due.
    kPointwise,
    kElementLoss,
    kClassLoss,
    kLinear,
    kExperts,
    kBatchedProduct,
    kEmbedding,
    kAttention,
    kClassStatistics,
    kHead,
    kConvolution,
    kMoments,
    kPadding,
    kMaxPooling,
    kAveragePooling,
    kAdaptivePooling,
    kView,
    kPermutation,
    kExpand,
    kAlongDims,  // Works along its `dim` or `dims`, and treats all indices of other dims alike.
    kSplit,      // Like kAlongDims, and cuts its argument into several results.
    kLastDims,   // Works along the dims of its `normalized_shape`, or else along the last dim.
    kRotation,
  };

  // Names the rewrite in partition/decompose.cc that turns the operator into ones with rules.
  enum class Decomposition : uint8_t {
    kNone,
    kIntoLinear,
    kBiasAfterSum,
    kByClasses,
    kHeadByClasses,
    kBatchNorm,
    kLayerNorm,
    kGroupNorm,
    kInstanceNorm,
  };

  // Names the rule in rows/ that says what the operator does with the rows of a batch.
  enum class Rows : uint8_t {
    kAsPartition,  // The rule follows from `partition`, or from LibTorch's tag for pointwise.
    kElementwise,
    kFirstDim,     // Treats the indices of dim 0 alike, and works along all other dims.
    kLastDims,     // Works along the dims of its `normalized_shape`, or else along the last dim.
    kLastTwoDims,  // Works on a stack of matrices.
    kAppendsDim,   // Works element by element, and makes a vector of each.
    kInsertsDim,   // Joins or places its arguments along a new `dim`.
    kAlongDims,
    kGather,
    kView,
    kPermutation,
    kExpand,
    kRepeat,
    kRepeatElements,
    kFromSizes,  // Makes a tensor of given sizes, and reads no elements.
    kLikeFirst,  // Makes a tensor of the first argument's sizes, and reads no elements.
    kRange,
    kLinear,
    kProduct,
    kEinsum,
    kEmbedding,
    kEmbeddingBag,
    kAttention,
    kRecurrent,
    kBatchNorm,
    kPadding,
    kClassLoss,
    kIndex,       // Reads or writes the elements that a list of `indices` picks.
    kIndexAlong,  // Likewise for one `index` along a `dim`.
    kMaskedSelect,
    kNonzero,
    kWholeBatch,  // Gives the whole batch's result by itself.
  };

  // How the operator depends on the strides of its first argument.
  enum class Strides : uint8_t {
    kAny,
    kMustFit,           // It is a view that fails for some strides.
    kAddressesStorage,  // It can reach any element of the underlying storage.
  };

  // Where the operator takes a weight that a tensor plan may shard.
  struct Weight {
    size_t argument = 0;
    std::optional<size_t> bias_argument = {};
    // The dim of the weight that indexes the output's features.
    int64_t output_dim = 0;
  };

  // Decides whether something holds for one call. `shapes` may be empty only for the conditions on
  // determinism.
  using Condition = bool (*)(const Node& node, const Values& shapes);

  struct OnCuda {
    // These two say when the kernel's bits vary from run to run. Null means never.
    Condition forward_varies = nullptr;
    Condition backward_varies = nullptr;
    // Says when the host must wait for the device. Null leaves that to LibTorch's tags.
    Condition makes_host_wait = nullptr;
    bool backward_makes_host_wait = false;
    // Whether we run it in fp32 under autocast. Unset means that we do if the CPU's autocast has a
    // policy for it and CUDA's has none, as such a kernel mostly fails on 16 bits.
    std::optional<bool> needs_fp32 = {};
    bool avoids_cudnn = false;
  };

  Kind kind = Kind::kOther;
  std::optional<Weight> weight = {};
  Autocast autocast = Autocast::kFollowsArguments;
  Saves saves = Saves::kArguments;
  Partition partition = Partition::kNone;
  Decomposition decomposition = Decomposition::kNone;
  Rows rows = Rows::kAsPartition;

  // Whether the first result has the shape of the first argument.
  bool keeps_shape = false;
  // Computes the shape of the first result from the tensors that the node reads, and throws if they
  // do not fit. It stands in for a meta kernel that LibTorch lacks, or that checks too little.
  std::vector<int64_t> (*shape)(const Node& node, const std::vector<at::Tensor>& reads) = nullptr;
  // Counts the multiply-adds for each element of the result. It is null for an operator that is
  // memory-bound.
  int64_t (*multiply_adds)(const Node& node, const Values& shapes) = nullptr;

  // Whether it takes random numbers from the job's stream; see operators.h.
  bool is_random = false;
  // The name of the argument that holds a dropout's probability, if it has one.
  std::string_view dropout_argument = {};

  // Whether the result is linear in the first argument while the other arguments are constants.
  bool is_linear = false;
  // Whether the result is a linear function of all float tensors among the arguments, plus a
  // constant. Views need not state this.
  bool is_affine = false;
  // Whether the gradient of every argument is 0 or missing, as that of `round` is.
  bool stops_gradient = false;
  // Whether the result holds the same values as the first argument, if those are integers.
  bool keeps_elements = false;
  // Whether a result may share memory with the first argument although the schema does not say so.
  bool aliases_undeclared = false;
  Strides strides = Strides::kAny;
  // For a view, the operator that gives the same result but copies where the strides do not fit.
  std::string_view copying_form = {};
  // Whether it uses files, the terminal or the process's state, or replaces or outruns a tensor's
  // memory. An archive may not call such an operator.
  bool reaches_outside = false;

  OnCuda cuda = {};
};

// `name` is qualified and has no overload, such as "aten::add_". The row that lists the name wins,
// then the one that lists it without the trailing underscore of a write in place, and then the
// first one with a pattern that matches it. A node has its traits at hand as `node.op.traits()`.
const OperatorTraits& TraitsOf(std::string_view name);

// Lists every name and every shell pattern in the table.
std::vector<std::string_view> NamesWithTraits();

}  // namespace lockstep
