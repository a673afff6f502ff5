#include "worker/engine/portable/coverage.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/result_type.h>
#include <torch/library.h>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {
namespace {

// Each list has names without their namespace. A name stands for all of its overloads, and for its
// form that writes in place.

// LibTorch's kernel serves these. It only moves or compares elements, or rounds each result once as
// IEEE 754 prescribes, or adds in the order of the indices in code that is the same for every
// processor.
constexpr std::string_view kExact =
    // Making and copying tensors.
    "_efficientzerotensor _local_scalar_dense _to_copy clone copy empty empty_like empty_strided "
    "eye fill full full_like lift_fresh lift_fresh_copy new_empty new_empty_strided new_full "
    "new_ones new_zeros ones ones_like resize resize_as scalar_tensor set zero zeros zeros_like "
    // Views.
    "_reshape_alias _unsafe_view alias as_strided detach diagonal expand permute select slice "
    "split split_with_sizes squeeze t transpose unbind unfold unsafe_split unsqueeze view "
    // Rearranging and indexing.
    "_index_put_impl cat col2im constant_pad_nd diagonal_backward embedding "
    "embedding_dense_backward flip gather im2col index index_add index_copy index_fill index_put "
    "index_select masked_fill masked_scatter masked_scatter_backward masked_select repeat roll "
    "scatter scatter_add select_backward select_scatter slice_backward slice_scatter stack tril "
    "triu unfold_backward where "
    // Comparing.
    "_assert_async _assert_tensor_metadata all amax amin any argmax argmin bucketize clamp "
    "clamp_max clamp_min eq equal ge gt is_same_size isinf isnan isneginf isposinf le logical_and "
    "logical_not logical_or lt max min ne nonzero nonzero_static searchsorted topk "
    // Arithmetic.
    "abs add ceil cumsum div floor hardtanh hardtanh_backward leaky_relu leaky_relu_backward mul "
    "nan_to_num neg nextafter nll_loss2d_backward nll_loss2d_forward nll_loss_backward "
    "nll_loss_forward reciprocal relu round rsub sgn sign sub threshold_backward trunc";

// LibTorch defines these by other operators, all of which are covered. An overload that has a CPU
// kernel in LibTorch is not meant.
constexpr std::string_view kComposite =
    "_safe_softmax arange argsort binary_cross_entropy_with_logits broadcast_tensors broadcast_to "
    "chunk clip concat concatenate contiguous conv1d conv2d cosine_similarity cross_entropy_loss "
    "diff einsum expand_as flatten isfinite item l1_loss layer_norm linear log_sigmoid log_softmax "
    "mT matmul mean movedim multiply narrow nll_loss nll_loss2d nll_loss_nd numpy_T outer pad "
    "relu6 repeat_interleave reshape reshape_as rms_norm softmax sort square sum swapaxes "
    "sym_numel sym_size take_along_dim tensor_split tile to true_divide type_as unflatten var "
    "view_as";

// Those of our own operators that call only covered ones.
constexpr std::string_view kOurs =
    "arithmetic attention batch_loads best_classes causal_mask class_loss class_statistics "
    "class_tally cross_entropy_loss dropout embedding_slice experts fill_random gated_delta_rule "
    "gather_rows head_best_classes head_loss head_statistics in_order narrow_linear note_routing "
    "positions preference_loss preference_tally rms_norm rotate rotate_by_halves swiglu total";

template <const std::string_view& kList>
bool IsListed(const c10::OperatorHandle& op, std::string_view space = "aten::") {
  static const absl::flat_hash_set<std::string_view> kNames = absl::StrSplit(kList, ' ');
  std::string_view name = op.operator_name().name;
  return absl::ConsumePrefix(&name, space) && kNames.contains(absl::StripSuffix(name, "_"));
}

// Returns the form of an operator that does not write in place, if it has a kernel of ours.
std::optional<c10::OperatorHandle> OwnFormOf(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  const std::optional<c10::OperatorHandle> plain = c10::Dispatcher::singleton().findSchema(
      {std::string(absl::StripSuffix(name.name, "_")), name.overload_name});
  return plain && plain->hasKernelForDispatchKey(kPortableKey) ? plain : std::nullopt;
}

bool IsOne(const c10::IValue& value) { return value.isScalar() && value.toScalar().equal(1); }

// Names the first argument whose value needs a kernel that is not portable, or returns "".
std::string_view FirstUnportableArgument(const c10::OperatorHandle& op, ArgumentAt argument) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  for (size_t index = 0; index < declared.size(); ++index) {
    const std::string& name = declared[index].name();
    const c10::IValue* value = argument(index);
    const auto is = [&](const auto& test) { return value != nullptr && test(*value); };
    const auto is_text = [&](const char* text) {
      return is([&](const c10::IValue& given) { return given == text; });
    };
    const bool is_none = is(std::mem_fn(&c10::IValue::isNone));
    const auto is_false = [](const c10::IValue& given) { return given == false; };
    const auto is_two = [](const c10::IValue& given) { return given.toScalar().equal(2); };
    if (name == "decimals" || (name == "rounding_mode" && !is_none) ||
        (name == "ord" && !is(is_two)) || (name == "mode" && !is_text("constant")) ||
        ((name == "transposed" || name == "scale_grad_by_freq") && !is(is_false)) ||
        (name == "padding" && declared[index].type()->kind() == c10::StringType::Kind) ||
        (name == "alpha" && op.operator_name().name.starts_with("aten::index_add") && !is(IsOne)))
      return name;
  }
  return "";
}

// Whether the operator is covered for at least some values of its arguments.
bool HasCoveredForm(const c10::OperatorHandle& op) {
  return IsListed<kExact>(op) || IsListed<kComposite>(op) || OwnFormOf(op);
}

bool HasFloats(std::span<const c10::IValue> values) {
  return std::ranges::any_of(values, [](const c10::IValue& value) {
    if (value.isList()) return HasFloats(value.toListRef());
    return value.isTensor() && value.toTensor().defined() &&
           !c10::isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/true);
  });
}

// LibTorch adds `alpha` × other with a fused multiply-add on some processors and not on others. So
// this multiplies first.
void ApplyAlpha(const c10::OperatorHandle& op, std::span<c10::IValue> arguments) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  if (declared.size() < 3 || declared[2].name() != "alpha" || IsOne(arguments[2]) ||
      !HasFloats(arguments.first(2)))
    return;
  // With a number as the other operand, the operator calls its overload for two tensors.
  if (!arguments[1].isTensor() || op.operator_name().name == "aten::rsub") return;
  const at::Tensor other = arguments[1].toTensor();
  const at::Scalar alpha = arguments[2].toScalar();
  arguments[1] = other.unsafeGetTensorImpl()->is_wrapped_number()
                     ? at::native::wrapped_scalar_tensor(other.item<double>() * alpha.toDouble())
                     : other.to(at::result_type(arguments[0].toTensor(), other)).mul(alpha);
  arguments[2] = 1;
}

// Takes each call in a PortableScope for which we have registered no kernel.
void Screen(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const std::span<c10::IValue> arguments = std::span(*stack).last(count);
  const auto run = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kPortableKey),
                       stack);
  };
  if (IsListed<kExact>(op) &&
      FirstUnportableArgument(op, [&](size_t index) { return &arguments[index]; }).empty()) {
    ApplyAlpha(op, arguments);
    return run();
  }
  if (!op.operator_name().name.starts_with("aten::") ||
      (!op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
       (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
        IsListed<kComposite>(op))))
    return run();
  if (const std::optional<c10::OperatorHandle> own = OwnFormOf(op)) {
    const at::Tensor target = arguments[0].toTensor();
    own->callBoxed(stack);
    stack->back() = target.copy_(stack->back().toTensor());
    return;
  }
  const bool takes_floats = HasFloats(arguments);
  if (!takes_floats) run();
  TORCH_CHECK(!takes_floats && !HasFloats(std::span(*stack).last(op.schema().returns().size())),
              op.operator_name(), " has no portable kernel; give the job `arithmetic: vendor`");
}

TORCH_LIBRARY_IMPL(_, PORTABLE_KEY, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&Screen>());
}

}  // namespace

bool IsCovered(const c10::OperatorHandle& op, ArgumentAt argument) {
  if (IsListed<kOurs>(op, "lockstep::")) return true;
  return HasCoveredForm(op) && FirstUnportableArgument(op, argument).empty();
}

std::string_view UncoveredArgument(const c10::OperatorHandle& op, ArgumentAt argument) {
  return HasCoveredForm(op) ? FirstUnportableArgument(op, argument) : "";
}

}  // namespace lockstep
