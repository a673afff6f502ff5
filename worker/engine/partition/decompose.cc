#include "worker/engine/partition/decompose.h"

#include <ATen/core/Reduction.h>

#include <numeric>

#include "worker/engine/graph/shapes.h"

namespace lockstep {
namespace {

using Ints = std::vector<int64_t>;
using Decomposition = OperatorTraits::Decomposition;

Argument Constant(c10::IValue value) { return Argument::Constant(std::move(value)); }

Ints Range(int64_t begin, int64_t end) {
  Ints numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

class Decomposer {
 public:
  Decomposer(const std::array<RuleContext, 2>& contexts, Values& shapes)
      : contexts_(contexts),
        context_(contexts[0]),
        node_(context_.node),
        shapes_(shapes),
        editor_(steps_, NodeAttributes::Of(node_)) {
    steps_.values = static_cast<int>(shapes.size());
  }

  std::vector<Node> Run(std::optional<int> sync_group) {
    if (node_.results.size() != 1 || !context_.HasShape(context_.result())) return {};
    const OperatorTraits& traits = node_.op.traits();
    switch (traits.decomposition) {
      case Decomposition::kIntoLinear:
        AsLinear(traits.weight->argument - 1);
        break;
      case Decomposition::kBiasAfterSum:
        TakeOutBias(traits.kind == OperatorTraits::Kind::kConvolution);
        break;
      case Decomposition::kByClasses:
        SplitByClasses();
        break;
      case Decomposition::kHeadByClasses:
        SplitHeadByClasses();
        break;
      case Decomposition::kBatchNorm:
        NormaliseBatch(sync_group);
        break;
      case Decomposition::kLayerNorm:
      case Decomposition::kGroupNorm:
      case Decomposition::kInstanceNorm:
        if (context_.HasShape(context_[0]) && IsCut(context_[0], 0))
          Normalise(traits.decomposition);
        break;
      case Decomposition::kNone:
        break;
    }
    if (!steps_.nodes.empty()) editor_.Yield(context_.result());
    return std::move(steps_.nodes);
  }

 private:
  // Whether either axis shards the value along one of the dims [first, end).
  bool IsCut(ValueId value, int64_t first, int64_t end = INT64_MAX) const {
    return std::ranges::any_of(contexts_, [&](const RuleContext& context) {
      const Cut* cut = context.CutOf(value);
      return cut != nullptr && cut->dim >= first && cut->dim < end;
    });
  }

  const Argument& operator[](std::string_view name) const { return ArgumentNamed(node_, name); }
  at::Tensor ShapeOf(const Argument& argument) const { return shapes_[argument.value].toTensor(); }

  // Appends a step, and returns its first result. The results' shapes are inferred unless given.
  Argument Call(std::string_view op, std::vector<Argument> arguments, const Values& results = {}) {
    const int count = std::max(1, static_cast<int>(results.size()));
    const ValueId first = editor_.CallForList(count, op, std::move(arguments))[0];
    shapes_.resize(steps_.values);
    std::ranges::copy(results, shapes_.begin() + first);
    if (results.empty()) InferShapes(steps_.nodes.back(), shapes_);
    return Argument::Of(first);
  }

  // Rewrites a product of the arguments `first` and `first + 1` as aten::linear.
  void AsLinear(size_t first) {
    const Argument& input = node_.arguments[first];
    const Argument& weight = node_.arguments[first + 1];
    if (!context_.HasShape(input.value) || !context_.HasShape(weight.value) ||
        context_.Dims(weight.value) != 2)
      return;
    const auto is_one = [&](const char* name) {
      return (*this)[name].constant.toScalar().equal(1);
    };
    if (first > 0 && (!context_.HasShape(context_[0]) || context_.Dims(context_[0]) != 1 ||
                      !is_one("alpha") || !is_one("beta")))
      return;
    Call("aten::linear",
         {input, Call("aten::t", {weight}), first > 0 ? node_.arguments[0] : Constant({})},
         {shapes_[context_.result()]});
  }

  // Reshapes a vector so that it broadcasts along dim 1 of a tensor with `dims` dims.
  Argument AlongChannels(const Argument& vector, int64_t dims) {
    Ints shape(dims - 1, 1);
    shape[0] = ShapeOf(vector).numel();
    return Call("aten::reshape", {vector, Constant(shape)});
  }

  void TakeOutBias(bool has_channels_first) {
    if (!IsCut(context_[1], 1, 2) || !context_.HasShape(context_[2])) return;
    std::vector<Argument> arguments = node_.arguments;
    const Argument bias = std::exchange(arguments[2], Constant({}));
    const Argument sum =
        Call(c10::toString(node_.op.operator_name()), arguments, {shapes_[context_.result()]});
    Call("aten::add.Tensor",
         {sum, has_channels_first ? AlongChannels(bias, context_.Dims(context_[1])) : bias});
  }

  void SplitByClasses() {
    const Cut* classes = context_.CutOf(context_[0]);
    if (classes == nullptr || classes->dim != 1 || classes->parts > 1 ||
        context_.Dims(context_[0]) != 2 || !context_.HasShape(context_[1]) ||
        context_.Dims(context_[1]) != 1 || context_.HasShape(context_[2]) ||
        SettingAt(node_, "reduction", 0) != at::Reduction::Sum ||
        !(*this)["label_smoothing"].constant.toScalar().equal(0)) {
      return;
    }
    const at::Tensor logits = ShapeOf(node_.arguments[0]);
    const Argument statistics =
        Call("lockstep::class_statistics", {node_.arguments[0], (*this)["target"], Constant(0)},
             {Meta({classes->slices(), 2, logits.size(0)}, logits.scalar_type())});
    Call("lockstep::class_loss", {statistics, (*this)["target"], (*this)["ignore_index"]},
         {shapes_[context_.result()]});
  }

  void SplitHeadByClasses() {
    if (!IsCut(context_[1], 0, 1)) return;
    Call("lockstep::class_loss",
         {Call("lockstep::head_statistics", node_.arguments), (*this)["targets"],
          (*this)["ignored"]},
         {shapes_[context_.result()]});
  }

  void NormaliseBatch(std::optional<int> sync_group) {
    const Argument& x = node_.arguments[0];
    const bool syncs = sync_group && IsTrainingBatchNorm(node_);
    if (!syncs && !IsCut(x.value, 2)) return;
    const at::Tensor input = ShapeOf(x);
    Argument moments = Call("lockstep::moments", {x}, {Meta({1, 3, input.size(1)}, at::kDouble)});
    if (syncs)
      moments = Call("lockstep::gather_tiles", {moments, Constant(*sync_group), Constant(false)});

    std::vector<Argument> arguments = {moments};
    for (const char* key :
         {"weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"})
      arguments.push_back((*this)[key]);
    arguments.insert(arguments.end(), {Constant(input.dim()), Constant(input.scalar_type())});
    Ints shape(input.dim() - 1, 1);
    shape[0] = input.size(1);
    const Argument factor = Call("lockstep::batch_coefficients", arguments,
                                 Values(2, Meta(shape, input.scalar_type())));
    const Argument y = Call("aten::addcmul", {Argument::Of(factor.value + 1), x, factor}, {input});
    // Under autocast the input may be narrower than the coefficients.
    Call("aten::type_as", {y, x}, {input});
  }

  void Normalise(Decomposition norm) {
    Argument x = node_.arguments[0];
    const at::Tensor input = ShapeOf(x);
    Ints dims = Range(std::min<int64_t>(2, input.dim()), input.dim());
    if (norm == Decomposition::kLayerNorm) {
      dims = Range(input.dim() - std::ssize(ConstantInts(&node_.arguments[1]).value_or(Ints())),
                   input.dim());
      if (dims.empty() || !IsCut(x.value, dims[0])) return;
    } else if (norm == Decomposition::kGroupNorm) {
      const int64_t groups = SettingAt(node_, "num_groups", 0).value();
      // Slices that hold no whole groups cannot be viewed by groups.
      if (const Cut* cut = context_.CutOf(x.value); cut != nullptr && groups % cut->slices() != 0)
        return;
      x = Call("aten::unflatten.int",
               {x, Constant(1), Constant(Ints{groups, input.size(1) / groups})});
      dims.push_back(input.dim());
    } else if (context_.HasShape((*this)["running_mean"].value)) {
      return;
    }
    const auto mean_of = [&](const Argument& values) {
      return Call("aten::mean.dim", {values, Constant(dims), Constant(true)});
    };
    const Argument mean = mean_of(x);
    const Argument centred = Call("aten::sub.Tensor", {x, mean});
    const Argument variance = mean_of(Call("aten::mul.Tensor", {centred, centred}));
    Argument y = Call(
        "aten::mul.Tensor",
        {centred, Call("aten::rsqrt", {Call("aten::add.Tensor", {variance, (*this)["eps"]})})});
    if (norm == Decomposition::kGroupNorm)
      y = Call("aten::flatten.using_ints", {y, Constant(1), Constant(2)});
    for (const auto& [op, key] :
         {std::pair{"aten::mul.Tensor", "weight"}, {"aten::add.Tensor", "bias"}}) {
      if (!context_.HasShape((*this)[key].value)) continue;
      y = Call(op,
               {y, norm == Decomposition::kLayerNorm ? (*this)[key]
                                                     : AlongChannels((*this)[key], input.dim())});
    }
  }

  const std::array<RuleContext, 2>& contexts_;
  const RuleContext& context_;
  const Node& node_;
  Values& shapes_;
  // Holds the new nodes. Its values go on from those of `shapes_`.
  Graph steps_;
  GraphEditor editor_;
};

}  // namespace

std::vector<Node> Decompose(const std::array<RuleContext, 2>& contexts,
                            std::optional<int> sync_group, Values& shapes) {
  return Decomposer(contexts, shapes).Run(sync_group);
}

}  // namespace lockstep
