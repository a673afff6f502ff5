#include "worker/engine/ops/traits.h"

#include <fnmatch.h>

#include <algorithm>
#include <string>
#include <unordered_map>

#include "absl/strings/strip.h"
#include "worker/engine/ops/node.h"
#include "worker/engine/ops/shapes.h"

namespace lockstep {
namespace {

bool IsValue(const Argument* argument) {
  return argument != nullptr && argument->kind == Argument::kValue;
}

bool Always(const Node& /*node*/, const Values& /*shapes*/) { return true; }
bool Never(const Node& /*node*/, const Values& /*shapes*/) { return false; }

bool HasWeights(const Node& node, const Values& /*shapes*/) {
  return IsValue(FindArgument(node, "weights"));
}

bool HasDim(const Node& node, const Values& /*shapes*/) {
  return FindArgument(node, "dim") != nullptr;
}

bool ReducesByProduct(const Node& node, const Values& /*shapes*/) {
  return ArgumentNamed(node, "reduce").constant == "prod";
}

bool PoolsBagsByMax(const Node& node, const Values& /*shapes*/) {
  constexpr int64_t kMaxMode = 2;
  return ArgumentNamed(node, "mode").constant == kMaxMode;
}

bool TakesBoundsFromTensors(const Node& node, const Values& /*shapes*/) {
  return node.op.schema().overload_name().find("Tensor") != std::string::npos;
}

bool IndexesByMask(const Node& node, const Values& shapes) {
  return std::ranges::any_of(ValuesOf(ArgumentNamed(node, "indices")), [&](ValueId index) {
    const auto dtype =
        shapes[index].isTensor() ? shapes[index].toTensor().scalar_type() : at::kLong;
    return dtype == at::kBool || dtype == at::kByte;
  });
}

bool FillsFromTensor(const Node& node, const Values& shapes) {
  const Argument* value = FindArgument(node, "value");
  return IsValue(value) && shapes[value->value].isTensor();
}

bool MustAddUpRepeats(const Node& node, const Values& /*shapes*/) {
  const Argument& size = ArgumentNamed(node, "output_size");
  return node.op.schema().overload_name().ends_with("Tensor") && size.constant.isNone() &&
         !IsValue(&size);
}

bool MustFindClassCount(const Node& node, const Values& /*shapes*/) {
  return ArgumentNamed(node, "num_classes").constant == int64_t{-1};
}

bool FindsIndices(const Node& node, const Values& /*shapes*/) { return node.arguments.size() == 1; }

struct TraitsRow {
  std::vector<std::string_view> names;
  OperatorTraits traits;
};

// An operator is listed once, so its row is all there is to know of it. The CUDA limits leave out
// the operators whose kernels kernels/deterministic.h replaces.
std::vector<TraitsRow> MakeTraitsRows() {
  using Kind = OperatorTraits::Kind;
  using Cast = OperatorTraits::Autocast;
  using Saves = OperatorTraits::Saves;
  using Rule = OperatorTraits::Partition;
  using Rows = OperatorTraits::Rows;
  using Split = OperatorTraits::Decomposition;
  using Strides = OperatorTraits::Strides;
  using Weight = OperatorTraits::Weight;
  // clang-format off
  return {
      // Matrix products, embeddings and attention.
      {{"aten::linear", "lockstep::narrow_linear"},
       {.kind = Kind::kMatrixProduct, .weight = Weight{1, 2, 0},
        .autocast = Cast::kNarrowsArguments, .saves = Saves::kOtherFactor,
        .partition = Rule::kLinear, .decomposition = Split::kBiasAfterSum,
        .multiply_adds = WeightFanIn}},
      {{"aten::addmm"},
       {.kind = Kind::kMatrixProduct, .weight = Weight{2, 0, 1},
        .autocast = Cast::kNarrowsArguments, .decomposition = Split::kIntoLinear,
        .rows = Rows::kProduct, .multiply_adds = LastSizeOfSecond}},
      {{"aten::mm"},
       {.kind = Kind::kMatrixProduct, .weight = Weight{1, {}, 1},
        .autocast = Cast::kNarrowsArguments, .saves = Saves::kOtherFactor,
        .decomposition = Split::kIntoLinear, .rows = Rows::kProduct,
        .multiply_adds = LastSizeOfFirst}},
      {{"aten::matmul"},
       {.kind = Kind::kMatrixProduct, .weight = Weight{1, {}, 1},
        .autocast = Cast::kNarrowsArguments, .saves = Saves::kOtherFactor,
        .partition = Rule::kBatchedProduct, .decomposition = Split::kIntoLinear,
        .multiply_adds = LastSizeOfFirst}},
      {{"aten::bmm"},
       {.kind = Kind::kMatrixProduct, .autocast = Cast::kNarrowsArguments,
        .saves = Saves::kOtherFactor, .partition = Rule::kBatchedProduct,
        .multiply_adds = LastSizeOfFirst}},
      {{"aten::addmv", "aten::baddbmm", "aten::cdist", "aten::dot", "aten::mv", "aten::outer"},
       {.rows = Rows::kProduct}},
      {{"aten::einsum"}, {.rows = Rows::kEinsum, .aliases_undeclared = true}},
      {{"aten::bilinear", "aten::pairwise_distance"}, {.rows = Rows::kLastDims}},
      {{"aten::embedding"},
       {.kind = Kind::kEmbedding, .weight = Weight{0, {}, 1}, .saves = Saves::kNothing,
        .partition = Rule::kEmbedding, .shape = EmbeddingShape}},
      {{"lockstep::embedding_slice"}, {.saves = Saves::kNothing}},
      {{"aten::embedding_bag", "aten::_embedding_bag"},
       {.rows = Rows::kEmbeddingBag, .cuda = {.backward_varies = PoolsBagsByMax}}},
      {{"lockstep::attention"},
       {.kind = Kind::kAttention, .autocast = Cast::kNarrowsResult, .saves = Saves::kAttention,
        .partition = Rule::kAttention, .shape = AttentionShape, .multiply_adds = TwiceTheKeys,
        .is_random = true, .dropout_argument = "dropout_p"}},
      {{"lockstep::causal_mask"}, {.kind = Kind::kCausalMask}},
      {{"lockstep::experts"},
       {.kind = Kind::kExperts, .autocast = Cast::kNarrowsArguments, .saves = Saves::kExperts,
        .partition = Rule::kExperts, .rows = Rows::kFirstDim, .keeps_shape = true,
        .multiply_adds = ExpertsMultiplyAdds, .cuda = {.makes_host_wait = Always}}},
      {{"lockstep::batch_loads"},
       {.kind = Kind::kBatchLoads, .partition = Rule::kAllGathers, .rows = Rows::kWholeBatch,
        .cuda = {.makes_host_wait = Always}}},
      {{"lockstep::note_routing"},
       {.kind = Kind::kRoutingNote, .partition = Rule::kAllGathers,
        .cuda = {.makes_host_wait = Always}}},
      {{"lockstep::gated_delta_rule"},
       {.saves = Saves::kDeltaRule, .rows = Rows::kFirstDim, .multiply_adds = ThriceTheKeySize}},
      {{"lockstep::rotate", "lockstep::rotate_by_halves"},
       {.autocast = Cast::kFollowsFirst, .saves = Saves::kNothing, .partition = Rule::kRotation,
        .keeps_shape = true}},
      {{"aten::gru", "aten::lstm", "aten::rnn_relu", "aten::rnn_tanh"},
       {.rows = Rows::kRecurrent, .cuda = {.avoids_cudnn = true}}},
      {{"aten::gru_cell", "aten::lstm_cell", "aten::rnn_relu_cell", "aten::rnn_tanh_cell"},
       {.rows = Rows::kFirstDim}},

      // Convolution, pooling, padding and resampling.
      {{"aten::conv1d", "aten::conv2d", "aten::conv3d", "lockstep::conv2d"},
       {.kind = Kind::kConvolution, .weight = Weight{1, 2, 0}, .autocast = Cast::kNarrowsArguments,
        .saves = Saves::kConvolution, .partition = Rule::kConvolution,
        .decomposition = Split::kBiasAfterSum, .shape = ConvolutionShape,
        .multiply_adds = WeightFanIn}},
      {{"aten::convolution"},
       {.kind = Kind::kConvolution, .autocast = Cast::kNarrowsArguments,
        .saves = Saves::kConvolution, .rows = Rows::kFirstDim, .shape = ConvolutionShape,
        .multiply_adds = WeightFanIn}},
      {{"aten::conv_transpose1d", "aten::conv_transpose2d", "aten::conv_transpose3d"},
       {.kind = Kind::kConvolution, .autocast = Cast::kNarrowsArguments,
        .saves = Saves::kConvolution, .rows = Rows::kFirstDim, .multiply_adds = WeightFanIn}},
      {{"aten::conv*"},
       {.kind = Kind::kConvolution, .saves = Saves::kConvolution, .multiply_adds = WeightFanIn}},
      {{"aten::max_pool1d", "aten::max_pool2d", "aten::max_pool3d"},
       {.saves = Saves::kInputAndIndices, .partition = Rule::kMaxPooling, .shape = PoolingShape,
        .cuda = {.needs_fp32 = false}}},
      {{"aten::max_pool?d_with_indices"},
       {.saves = Saves::kInputAndIndices, .rows = Rows::kFirstDim, .shape = PoolingShape}},
      {{"aten::avg_pool1d", "aten::avg_pool2d", "aten::avg_pool3d"},
       {.partition = Rule::kAveragePooling, .shape = PoolingShape, .cuda = {.needs_fp32 = false}}},
      {{"aten::adaptive_avg_pool1d", "aten::adaptive_avg_pool2d", "aten::adaptive_avg_pool3d"},
       {.partition = Rule::kAdaptivePooling, .cuda = {.needs_fp32 = false}}},
      {{"aten::adaptive_max_pool3d", "aten::reflection_pad?d", "aten::replication_pad?d"},
       {.rows = Rows::kFirstDim, .cuda = {.needs_fp32 = false}}},
      {{"aten::pad", "aten::constant_pad_nd"},
       {.saves = Saves::kNothing, .partition = Rule::kPadding}},
      {{"aten::upsample_bilinear2d", "aten::upsample_nearest2d"},
       {.saves = Saves::kNothing, .rows = Rows::kFirstDim}},
      {{"aten::_adaptive_avg_pool?d", "aten::_upsample_*", "aten::adaptive_max_pool1d",
        "aten::adaptive_max_pool2d", "aten::affine_grid_generator", "aten::channel_shuffle",
        "aten::col2im", "aten::im2col", "aten::pixel_shuffle", "aten::pixel_unshuffle",
        "aten::upsample_*"},
       {.rows = Rows::kFirstDim}},
      {{"aten::grid_sampler", "aten::grid_sampler_2d", "aten::grid_sampler_3d"},
       {.rows = Rows::kFirstDim, .cuda = {.backward_varies = Always}}},

      // Norms.
      {{"aten::batch_norm"},
       {.kind = Kind::kBatchNorm, .autocast = Cast::kFollowsFirst,
        .decomposition = Split::kBatchNorm, .rows = Rows::kBatchNorm, .shape = ChannelNormShape}},
      {{"aten::*batch_norm*"}, {.kind = Kind::kBatchNorm, .rows = Rows::kBatchNorm}},
      {{"lockstep::moments"}, {.partition = Rule::kMoments}},
      {{"aten::layer_norm"},
       {.autocast = Cast::kKeepsResultDtype, .partition = Rule::kLastDims,
        .decomposition = Split::kLayerNorm, .keeps_shape = true}},
      {{"aten::rms_norm", "lockstep::rms_norm"},
       {.autocast = Cast::kKeepsResultDtype, .partition = Rule::kLastDims, .keeps_shape = true}},
      {{"aten::group_norm"},
       {.autocast = Cast::kKeepsResultDtype, .decomposition = Split::kGroupNorm,
        .rows = Rows::kFirstDim, .shape = ChannelNormShape}},
      {{"aten::instance_norm"}, {.decomposition = Split::kInstanceNorm, .rows = Rows::kFirstDim}},
      {{"aten::native_layer_norm"}, {.rows = Rows::kLastDims}},

      // Losses.
      {{"aten::cross_entropy_loss"},
       {.kind = Kind::kClassLoss, .autocast = Cast::kKeepsResultDtype,
        .saves = Saves::kLogProbabilities, .partition = Rule::kClassLoss,
        .decomposition = Split::kByClasses, .shape = ClassLossShape}},
      {{"lockstep::cross_entropy_loss"},
       {.kind = Kind::kClassLoss, .autocast = Cast::kKeepsResultDtype,
        .saves = Saves::kFirstArgument, .partition = Rule::kClassLoss,
        .decomposition = Split::kByClasses, .shape = ClassLossShape}},
      {{"aten::nll_loss", "aten::nll_loss2d", "aten::nll_loss_nd"},
       {.kind = Kind::kClassLoss, .partition = Rule::kClassLoss}},
      {{"lockstep::class_statistics"},
       {.autocast = Cast::kKeepsResultDtype, .saves = Saves::kFirstArgument,
        .partition = Rule::kClassStatistics, .shape = StatisticsShape}},
      {{"lockstep::best_classes"},
       {.autocast = Cast::kKeepsResultDtype, .partition = Rule::kClassStatistics,
        .shape = StatisticsShape}},
      {{"lockstep::class_loss", "lockstep::preference_loss"},
       {.partition = Rule::kAllGathers, .shape = ScalarShape}},
      {{"lockstep::class_tally", "lockstep::preference_tally"},
       {.partition = Rule::kAllGathers, .shape = TallyShape}},
      {{"lockstep::head_loss"},
       {.kind = Kind::kHead, .weight = Weight{1, 2, 0}, .autocast = Cast::kNarrowsArguments,
        .saves = Saves::kHeadBlocks, .partition = Rule::kHead,
        .decomposition = Split::kHeadByClasses, .shape = ScalarShape,
        .multiply_adds = HeadMultiplyAdds}},
      {{"lockstep::head_statistics", "lockstep::head_best_classes"},
       {.kind = Kind::kHead, .weight = Weight{1, 2, 0}, .autocast = Cast::kNarrowsArguments,
        .saves = Saves::kHeadBlocks, .partition = Rule::kHead, .shape = StatisticsShape,
        .multiply_adds = HeadMultiplyAdds}},
      {{"aten::mse_loss"},
       {.kind = Kind::kElementLoss, .partition = Rule::kElementLoss, .shape = ElementLossShape}},
      {{"aten::binary_cross_entropy"},
       {.kind = Kind::kElementLoss, .partition = Rule::kElementLoss, .cuda = {.needs_fp32 = true}}},
      {{"aten::binary_cross_entropy_with_logits", "aten::huber_loss", "aten::l1_loss",
        "aten::smooth_l1_loss"},
       {.kind = Kind::kElementLoss, .partition = Rule::kElementLoss}},
      {{"aten::hinge_embedding_loss", "aten::kl_div", "aten::margin_ranking_loss",
        "aten::poisson_nll_loss", "aten::soft_margin_loss"},
       {.rows = Rows::kElementwise}},
      {{"aten::cosine_embedding_loss", "aten::multi_margin_loss", "aten::multilabel_margin_loss",
        "aten::triplet_margin_loss"},
       {.rows = Rows::kFirstDim}},
      {{"aten::ctc_loss"}, {.cuda = {.backward_varies = Always, .makes_host_wait = Always}}},
      {{"aten::_ctc_loss"}, {.cuda = {.backward_varies = Always}}},
      {{"lockstep::barlow_twins", "lockstep::simclr", "lockstep::swav"}, {.shape = ScalarShape}},
      {{"lockstep::push_queue_", "lockstep::sinkhorn_codes", "lockstep::sinkhorn_step",
        "lockstep::unit_rows", "lockstep::with_queue"},
       {.keeps_shape = true}},

      // Random numbers.
      {{"lockstep::dropout"},
       {.kind = Kind::kDropout, .saves = Saves::kDropoutMask, .partition = Rule::kPointwise,
        .keeps_shape = true, .is_random = true, .dropout_argument = "p"}},
      {{"aten::dropout"},
       {.partition = Rule::kPointwise, .keeps_shape = true, .dropout_argument = "p"}},
      {{"aten::*dropout*"}, {.dropout_argument = "p"}},
      {{"lockstep::fill_random_"},
       {.kind = Kind::kRandomFill, .rows = Rows::kLikeFirst, .is_random = true,
        .stops_gradient = true}},

      // Communication and autograd.
      {{"lockstep::move"}, {.kind = Kind::kMove, .saves = Saves::kNothing}},
      {{"lockstep::gather_tiles"},
       {.kind = Kind::kGatherTiles, .saves = Saves::kNothing, .keeps_shape = true}},
      {{"lockstep::gather_rows"},
       {.kind = Kind::kGatherRows, .saves = Saves::kNothing, .partition = Rule::kAllGathers,
        .keeps_shape = true}},
      {{"lockstep::total"}, {.kind = Kind::kTotal, .saves = Saves::kNothing}},
      {{"lockstep::watch"},
       {.kind = Kind::kWatch, .partition = Rule::kPointwise, .keeps_shape = true}},
      {{"lockstep::grad"}, {.kind = Kind::kGradient, .shape = GradientShape}},
      {{"aten::detach"},
       {.kind = Kind::kDetach, .partition = Rule::kPointwise, .is_affine = true,
        .stops_gradient = true}},

      // Operators that work element by element. LibTorch tags most of these as pointwise itself.
      {{"aten::add", "aten::neg", "aten::rsub", "aten::sub"},
       {.saves = Saves::kNothing, .rows = Rows::kElementwise, .is_affine = true}},
      {{"aten::mul"}, {.saves = Saves::kOtherFactor, .rows = Rows::kElementwise, .is_linear = true}},
      {{"aten::div"}, {.rows = Rows::kElementwise, .is_linear = true}},
      {{"aten::pow"}, {.autocast = Cast::kKeepsResultDtype}},
      {{"aten::exp"}, {.autocast = Cast::kKeepsResultDtype, .saves = Saves::kResults}},
      {{"aten::relu"}, {.saves = Saves::kResults, .keeps_shape = true}},
      {{"aten::rsqrt", "aten::sigmoid", "aten::sqrt", "aten::tanh"}, {.saves = Saves::kResults}},
      {{"aten::elu", "aten::gelu", "aten::hardsigmoid", "aten::hardswish", "aten::hardtanh",
        "aten::leaky_relu", "aten::mish", "aten::relu6", "aten::silu", "aten::softplus",
        "aten::square", "lockstep::swiglu"},
       {.partition = Rule::kPointwise}},
      {{"aten::__and__", "aten::__iand__", "aten::__ior__", "aten::__ixor__", "aten::__or__",
        "aten::__xor__", "aten::absolute", "aten::arc*", "aten::celu", "aten::clip",
        "aten::complex", "aten::conj", "aten::divide", "aten::eq", "aten::fake_quantize_per_t*",
        "aten::fill", "aten::floor_divide", "aten::ge", "aten::greater*", "aten::gt",
        "aten::hardshrink", "aten::imag", "aten::isclose", "aten::isfinite", "aten::le",
        "aten::less*", "aten::lift_fresh_copy", "aten::log_sigmoid", "aten::lt", "aten::multiply",
        "aten::ne", "aten::negative", "aten::not_equal", "aten::polar", "aten::real",
        "aten::resolve_conj", "aten::selu", "aten::softshrink", "aten::special_digamma",
        "aten::special_erf*", "aten::special_exp*", "aten::special_gammaln",
        "aten::special_log1p", "aten::special_logit", "aten::special_ndtr",
        "aten::special_xlogy", "aten::subtract", "aten::threshold", "aten::true_divide"},
       {.rows = Rows::kElementwise}},
      {{"aten::ceil", "aten::floor", "aten::round", "aten::sign", "aten::trunc", "aten::zero"},
       {.rows = Rows::kElementwise, .stops_gradient = true}},
      {{"aten::prelu"}, {.rows = Rows::kFirstDim}},
      {{"aten::masked_fill"},
       {.saves = Saves::kNothing, .partition = Rule::kPointwise, .is_affine = true,
        .cuda = {.makes_host_wait = FillsFromTensor}}},
      {{"aten::where"},
       {.saves = Saves::kNothing, .partition = Rule::kPointwise, .is_affine = true,
        .cuda = {.makes_host_wait = FindsIndices}}},

      // Operators that make a tensor without reading the elements of another.
      {{"aten::full_like", "aten::zeros_like"},
       {.partition = Rule::kPointwise, .rows = Rows::kLikeFirst, .stops_gradient = true}},
      {{"aten::ones_like"},
       {.partition = Rule::kPointwise, .rows = Rows::kLikeFirst, .keeps_shape = true,
        .stops_gradient = true}},
      {{"aten::full", "aten::new_full", "aten::new_ones", "aten::new_zeros", "aten::ones",
        "aten::zeros"},
       {.rows = Rows::kFromSizes, .stops_gradient = true}},
      {{"aten::empty_like"},
       {.kind = Kind::kUninitialised, .rows = Rows::kLikeFirst, .stops_gradient = true}},
      {{"aten::*empty*"},
       {.kind = Kind::kUninitialised, .rows = Rows::kFromSizes, .stops_gradient = true}},
      {{"aten::arange"}, {.rows = Rows::kRange}},

      // Copies and casts.
      {{"aten::clone"},
       {.saves = Saves::kNothing, .partition = Rule::kPointwise, .keeps_shape = true,
        .is_linear = true}},
      {{"aten::contiguous"},
       {.saves = Saves::kNothing, .partition = Rule::kPointwise, .is_linear = true}},
      {{"aten::copy"},
       {.saves = Saves::kNothing, .partition = Rule::kPointwise, .is_affine = true}},
      {{"aten::_to_copy", "lockstep::in_order"}, {.rows = Rows::kElementwise, .is_affine = true}},
      {{"aten::to"},
       {.kind = Kind::kCast, .autocast = Cast::kKeepsResultDtype, .saves = Saves::kNothing,
        .partition = Rule::kPointwise, .is_linear = true, .keeps_elements = true}},
      {{"aten::type_as"},
       {.saves = Saves::kNothing, .partition = Rule::kPointwise, .is_affine = true,
        .aliases_undeclared = true}},
      {{"aten::cat"},
       {.saves = Saves::kNothing, .partition = Rule::kAlongDims, .is_affine = true,
        .cuda = {.needs_fp32 = false}}},
      {{"aten::concat", "aten::concatenate"}, {.rows = Rows::kAlongDims, .is_affine = true}},
      {{"aten::stack"},
       {.saves = Saves::kNothing, .rows = Rows::kInsertsDim, .is_affine = true,
        .cuda = {.needs_fp32 = false}}},
      {{"aten::select_backward"}, {.rows = Rows::kInsertsDim, .is_affine = true}},
      {{"aten::repeat"}, {.saves = Saves::kNothing, .rows = Rows::kRepeat}},
      {{"aten::tile"}, {.rows = Rows::kRepeat}},
      {{"aten::view_as_real"}, {.rows = Rows::kAppendsDim}},
      {{"aten::tril", "aten::triu"}, {.rows = Rows::kLastTwoDims}},
      {{"aten::diag_embed"}, {.rows = Rows::kLastDims}},

      // Views.
      {{"aten::alias"}, {.partition = Rule::kPointwise, .is_linear = true}},
      {{"aten::view"},
       {.partition = Rule::kView, .is_linear = true, .keeps_elements = true,
        .strides = Strides::kMustFit, .copying_form = "aten::reshape"}},
      {{"aten::_unsafe_view"},
       {.partition = Rule::kView, .aliases_undeclared = true, .strides = Strides::kMustFit,
        .copying_form = "aten::reshape"}},
      {{"aten::view_as"},
       {.rows = Rows::kView, .strides = Strides::kMustFit, .copying_form = "aten::reshape_as"}},
      {{"aten::ravel", "aten::reshape_as"}, {.rows = Rows::kView}},
      {{"aten::view_as_complex"}, {.rows = Rows::kLastDims, .strides = Strides::kMustFit}},
      {{"aten::as_strided*"}, {.strides = Strides::kAddressesStorage}},
      {{"aten::reshape"}, {.partition = Rule::kView, .is_linear = true, .keeps_elements = true}},
      {{"aten::flatten"}, {.partition = Rule::kView, .keeps_elements = true}},
      {{"aten::squeeze"}, {.partition = Rule::kView, .is_linear = true}},
      {{"aten::unflatten", "aten::unsqueeze"}, {.partition = Rule::kView}},
      {{"aten::permute", "aten::t", "aten::transpose"}, {.partition = Rule::kPermutation}},
      {{"aten::mT", "aten::movedim", "aten::moveaxis", "aten::numpy_T", "aten::swapaxes",
        "aten::swapdims"},
       {.rows = Rows::kPermutation}},
      {{"aten::expand"}, {.partition = Rule::kExpand}},
      {{"aten::broadcast_to", "aten::expand_as"}, {.rows = Rows::kExpand}},
      {{"aten::broadcast_tensors"}, {.partition = Rule::kPointwise, .aliases_undeclared = true}},
      {{"aten::chunk", "aten::split", "aten::split_with_sizes"},
       {.partition = Rule::kSplit, .is_affine = true}},
      {{"aten::narrow"},
       {.partition = Rule::kAlongDims, .cuda = {.makes_host_wait = TakesBoundsFromTensors}}},
      {{"aten::atleast_1d", "aten::atleast_2d", "aten::atleast_3d"},
       {.rows = Rows::kView, .aliases_undeclared = true}},
      {{"aten::unsafe_chunk", "aten::unsafe_split"},
       {.rows = Rows::kAlongDims, .aliases_undeclared = true}},
      {{"aten::meshgrid", "aten::sum_to_size"}, {.aliases_undeclared = true}},
      {{"aten::sym_size"}, {.kind = Kind::kSizeQuery}},

      // Operators that work along some dims.
      {{"aten::_log_softmax", "aten::_softmax", "aten::amax", "aten::amin", "aten::cumsum",
        "aten::flip", "aten::logsumexp", "aten::var"},
       {.partition = Rule::kAlongDims}},
      {{"aten::select", "aten::slice", "aten::unbind"},
       {.partition = Rule::kAlongDims, .is_affine = true}},
      {{"aten::all", "aten::aminmax", "aten::any", "aten::argmax", "aten::argmin", "aten::argsort",
        "aten::cosine_similarity", "aten::count_nonzero", "aten::cross", "aten::cummax",
        "aten::cummin", "aten::diagonal", "aten::diff", "aten::fft_fft*", "aten::fft_ifft*",
        "aten::fft_irfft*", "aten::fft_rfft*", "aten::glu", "aten::kthvalue",
        "aten::logcumsumexp", "aten::max", "aten::min", "aten::mode", "aten::nanmean",
        "aten::nansum", "aten::norm", "aten::rot90", "aten::slice_backward",
        "aten::slice_scatter", "aten::sort", "aten::std", "aten::std_mean", "aten::tensor_split",
        "aten::topk", "aten::unfold", "aten::var_mean"},
       {.rows = Rows::kAlongDims}},
      {{"aten::log_softmax", "aten::softmax"},
       {.autocast = Cast::kKeepsResultDtype, .saves = Saves::kResults,
        .partition = Rule::kAlongDims}},
      // CUDA's autocast would widen the softmax within this one, and its backward would then fail.
      {{"aten::_safe_softmax"}, {.autocast = Cast::kSuspended, .partition = Rule::kAlongDims}},
      {{"aten::mean", "aten::roll"},
       {.saves = Saves::kNothing, .partition = Rule::kAlongDims, .is_affine = true}},
      {{"aten::sum"},
       {.autocast = Cast::kKeepsResultDtype, .saves = Saves::kNothing,
        .partition = Rule::kAlongDims, .is_affine = true}},
      {{"aten::cumprod", "aten::prod", "aten::trace"},
       {.rows = Rows::kAlongDims, .cuda = {.backward_makes_host_wait = true}}},
      {{"aten::median", "aten::nanmedian"},
       {.rows = Rows::kAlongDims, .cuda = {.forward_varies = HasDim}}},

      // Indexing and scattering.
      {{"aten::index"},
       {.saves = Saves::kNothing, .rows = Rows::kIndex,
        .cuda = {.makes_host_wait = IndexesByMask}}},
      {{"aten::index_put"},
       {.autocast = Cast::kMatchesDestination, .rows = Rows::kIndex,
        .cuda = {.makes_host_wait = IndexesByMask}}},
      {{"aten::index_select"}, {.rows = Rows::kIndexAlong}},
      {{"aten::index_add"}, {.autocast = Cast::kMatchesDestination, .rows = Rows::kIndexAlong}},
      {{"aten::index_copy"},
       {.autocast = Cast::kMatchesDestination, .rows = Rows::kIndexAlong,
        .cuda = {.needs_fp32 = false}}},
      {{"aten::gather", "aten::take_along_dim"}, {.rows = Rows::kGather}},
      {{"aten::scatter", "aten::scatter_add"},
       {.autocast = Cast::kMatchesDestination, .rows = Rows::kAlongDims}},
      {{"aten::masked_select"}, {.rows = Rows::kMaskedSelect}},
      {{"aten::argwhere", "aten::nonzero"}, {.rows = Rows::kNonzero}},
      {{"aten::masked_scatter"},
       {.autocast = Cast::kMatchesDestination, .cuda = {.backward_makes_host_wait = true}}},
      {{"aten::scatter_reduce"},
       {.autocast = Cast::kMatchesDestination, .rows = Rows::kAlongDims,
        .cuda = {.forward_varies = ReducesByProduct}}},
      {{"aten::index_fill"},
       {.rows = Rows::kIndexAlong, .cuda = {.makes_host_wait = FillsFromTensor}}},
      {{"aten::histc", "aten::index_reduce", "aten::max_unpool2d", "aten::max_unpool3d",
        "aten::put"},
       {.cuda = {.forward_varies = Always}}},
      {{"aten::take"}, {.cuda = {.backward_varies = Always}}},
      {{"aten::bincount"}, {.cuda = {.forward_varies = HasWeights}}},
      {{"aten::repeat_interleave"},
       {.rows = Rows::kRepeatElements, .cuda = {.makes_host_wait = MustAddUpRepeats}}},
      {{"aten::one_hot"},
       {.rows = Rows::kAppendsDim, .cuda = {.makes_host_wait = MustFindClassCount}}},

      // Composite operators that read a tensor on the host, which LibTorch's tags miss. All of
      // linalg but its plain arithmetic checks its own results there.
      {{"aten::combinations", "aten::corrcoef", "aten::cov", "aten::is_nonzero", "aten::isin",
        "aten::item", "aten::linalg_*"},
       {.cuda = {.makes_host_wait = Always}}},
      {{"aten::nonzero_numpy"}, {.rows = Rows::kNonzero, .cuda = {.makes_host_wait = Always}}},
      {{"aten::linalg_cholesky", "aten::linalg_det", "aten::linalg_eigh", "aten::linalg_eigvalsh",
        "aten::linalg_inv", "aten::linalg_matrix_exp", "aten::linalg_pinv", "aten::linalg_qr",
        "aten::linalg_slogdet", "aten::linalg_solve", "aten::linalg_solve_triangular",
        "aten::linalg_svd", "aten::linalg_svdvals", "aten::matrix_exp"},
       {.rows = Rows::kLastTwoDims, .cuda = {.makes_host_wait = Always}}},
      {{"aten::linspace", "aten::logspace"}, {.cuda = {.makes_host_wait = TakesBoundsFromTensors}}},
      {{"aten::linalg_cross", "aten::linalg_diagonal", "aten::linalg_matrix_norm",
        "aten::linalg_norm", "aten::linalg_vecdot"},
       {.rows = Rows::kAlongDims, .cuda = {.makes_host_wait = Never}}},
      {{"aten::linalg_matmul"}, {.rows = Rows::kProduct, .cuda = {.makes_host_wait = Never}}},
      {{"aten::linalg_multi_dot"}, {.cuda = {.makes_host_wait = Never}}},
      {{"aten::linalg_vector_norm"},
       {.partition = Rule::kAlongDims, .cuda = {.makes_host_wait = Never}}},

      // Operators with effects beyond their results.
      {{"aten::_assert*"}, {.kind = Kind::kAssertion}},
      {{"aten::_backward", "aten::_cufft_*", "aten::_print", "aten::_reshape_alias",
        "aten::_reshape_alias_copy", "aten::_resize_output_", "aten::from_file",
        "aten::record_stream", "aten::requires_grad_", "aten::resize_", "aten::resize_as_",
        "aten::set", "aten::set_data", "aten::*_unsafe"},
       {.reaches_outside = true}},
  };
  // clang-format on
}

struct TraitsTable {
  TraitsTable() {
    for (const TraitsRow& row : rows) {
      for (const std::string_view name : row.names) {
        if (name.find_first_of("*?") == std::string_view::npos) {
          by_name.emplace(name, &row.traits);
        } else {
          by_pattern.emplace_back(name, &row.traits);
        }
      }
    }
  }

  static const TraitsTable& Get() {
    static const TraitsTable kTable;
    return kTable;
  }

  std::vector<TraitsRow> rows = MakeTraitsRows();
  std::unordered_map<std::string_view, const OperatorTraits*> by_name;
  std::vector<std::pair<std::string, const OperatorTraits*>> by_pattern;
};

}  // namespace

const OperatorTraits& TraitsOf(std::string_view name) {
  static constexpr OperatorTraits kDefaults;
  const TraitsTable& table = TraitsTable::Get();
  for (const std::string_view key : {name, absl::StripSuffix(name, "_")}) {
    if (const auto row = table.by_name.find(key); row != table.by_name.end()) return *row->second;
  }
  const std::string terminated(name);
  for (const auto& [pattern, traits] : table.by_pattern) {
    if (fnmatch(pattern.c_str(), terminated.c_str(), 0) == 0) return *traits;
  }
  return kDefaults;
}

std::vector<std::string_view> NamesWithTraits() {
  std::vector<std::string_view> names;
  for (const TraitsRow& row : TraitsTable::Get().rows)
    names.insert(names.end(), row.names.begin(), row.names.end());
  return names;
}

}  // namespace lockstep
