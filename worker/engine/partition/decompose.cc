#include "worker/engine/partition/decompose.h"

#include <ATen/core/Reduction.h>

#include <numeric>

#include "worker/engine/graph/shapes.h"

namespace lockstep {
namespace {

using Ints = std::vector<int64_t>;

Argument Constant(c10::IValue value) { return Argument::Constant(std::move(value)); }

Ints Range(int64_t begin, int64_t end) {
  Ints numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

class Decomposer {
 public:
  Decomposer(const std::array<Site, 2>& sites, Values& shapes)
      : sites_(sites), site_(sites[0]), node_(site_.node), shapes_(shapes) {}

  std::vector<Node> Run(std::optional<int> sync_group) {
    const std::string_view name = BaseName(node_);
    if (node_.results.size() != 1 || !site_.HasShape(site_.result())) return {};
    if (name == "addmm" || name == "mm" || name == "matmul") AsLinear(name == "addmm" ? 1 : 0);
    if (name == "linear" || name == "conv1d" || name == "conv2d" || name == "conv3d")
      TakeOutBias(name != "linear");
    if (name == "cross_entropy_loss") SplitByClasses();
    if (name == "batch_norm") NormaliseBatch(sync_group);
    if (name.ends_with("_norm") && name != "batch_norm" && site_.HasShape(site_[0]) &&
        IsCut(site_[0], 0))
      Normalise(name);
    if (!nodes_.empty()) nodes_.back().results = node_.results;
    return std::move(nodes_);
  }

 private:
  // In dim `first` or a later one, but before `end`.
  bool IsCut(ValueId value, int64_t first, int64_t end = INT64_MAX) const {
    return std::ranges::any_of(sites_, [&](const Site& site) {
      const Cut* cut = site.CutOf(value);
      return cut != nullptr && cut->dim >= first && cut->dim < end;
    });
  }

  const Argument& operator[](std::string_view name) const { return *FindArgument(node_, name); }
  at::Tensor ShapeOf(const Argument& argument) const { return shapes_[argument.value].toTensor(); }

  // The shapes of the results are inferred, unless they are given.
  Argument Call(std::string_view op, std::vector<Argument> arguments,
                const std::vector<c10::IValue>& results = {}) {
    Node& node = nodes_.emplace_back(node_);
    Recast(node, op, std::move(arguments));
    node.results.clear();
    for (const c10::IValue& result : results.empty() ? Values(1) : results) {
      node.results.push_back(static_cast<ValueId>(shapes_.size()));
      shapes_.push_back(result);
    }
    if (results.empty()) InferShapes(node, shapes_);
    return Argument::Of(node.results[0]);
  }

  void AsLinear(size_t first) {
    const Argument& input = node_.arguments[first];
    const Argument& weight = node_.arguments[first + 1];
    if (!site_.HasShape(input.value) || !site_.HasShape(weight.value) ||
        site_.Dims(weight.value) != 2)
      return;
    const auto is_one = [&](const char* name) {
      return (*this)[name].constant.toScalar().equal(1);
    };
    if (first > 0 && (!site_.HasShape(site_[0]) || site_.Dims(site_[0]) != 1 || !is_one("alpha") ||
                      !is_one("beta")))
      return;
    Call("aten::linear",
         {input, Call("aten::t", {weight}), first > 0 ? node_.arguments[0] : Constant({})},
         {shapes_[site_.result()]});
  }

  // A vector over dim 1 of a tensor with these many dims, ready to broadcast.
  Argument AlongChannels(const Argument& vector, int64_t dims) {
    Ints shape(dims - 1, 1);
    shape[0] = ShapeOf(vector).numel();
    return Call("aten::reshape", {vector, Constant(shape)});
  }

  void TakeOutBias(bool has_channels_first) {
    if (!IsCut(site_[1], 1, 2) || !site_.HasShape(site_[2])) return;
    std::vector<Argument> arguments = node_.arguments;
    const Argument bias = std::exchange(arguments[2], Constant({}));
    const Argument sum =
        Call(c10::toString(node_.op.operator_name()), arguments, {shapes_[site_.result()]});
    Call("aten::add.Tensor",
         {sum, has_channels_first ? AlongChannels(bias, site_.Dims(site_[1])) : bias});
  }

  void SplitByClasses() {
    const Cut* classes = site_.CutOf(site_[0]);
    if (classes == nullptr || classes->dim != 1 || classes->parts > 1 ||
        site_.Dims(site_[0]) != 2 || !site_.HasShape(site_[1]) || site_.Dims(site_[1]) != 1 ||
        site_.HasShape(site_[2]) || SettingAt(node_, "reduction", 0) != at::Reduction::Sum ||
        !(*this)["label_smoothing"].constant.toScalar().equal(0)) {
      return;
    }
    const at::Tensor logits = ShapeOf(node_.arguments[0]);
    const Argument statistics =
        Call("lockstep::class_statistics", {node_.arguments[0], (*this)["target"], Constant(0)},
             {Meta({classes->slices(), 2, logits.size(0)}, logits.scalar_type())});
    Call("lockstep::class_loss", {statistics, (*this)["target"], (*this)["ignore_index"]},
         {shapes_[site_.result()]});
  }

  void NormaliseBatch(std::optional<int> sync_group) {
    const Argument& x = node_.arguments[0];
    const bool syncs = sync_group && (*this)["training"].kind == Argument::kTraining;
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

  void Normalise(std::string_view name) {
    Argument x = node_.arguments[0];
    const at::Tensor input = ShapeOf(x);
    Ints dims = Range(2, input.dim());
    if (name == "layer_norm") {
      dims = Range(input.dim() - std::ssize(ConstantInts(&node_.arguments[1]).value_or(Ints())),
                   input.dim());
      if (dims.empty() || !IsCut(x.value, dims[0])) return;
    } else if (name == "group_norm") {
      const int64_t groups = SettingAt(node_, "num_groups", 0).value();
      // Slices that hold no whole groups cannot be viewed by groups.
      if (const Cut* cut = site_.CutOf(x.value); cut != nullptr && groups % cut->slices() != 0)
        return;
      x = Call("aten::unflatten.int",
               {x, Constant(1), Constant(Ints{groups, input.size(1) / groups})});
      dims.push_back(input.dim());
    } else if (name != "instance_norm" || site_.HasShape((*this)["running_mean"].value)) {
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
    if (name == "group_norm") y = Call("aten::flatten.using_ints", {y, Constant(1), Constant(2)});
    for (const auto& [op, key] :
         {std::pair{"aten::mul.Tensor", "weight"}, {"aten::add.Tensor", "bias"}}) {
      if (!site_.HasShape((*this)[key].value)) continue;
      y = Call(op,
               {y, name == "layer_norm" ? (*this)[key] : AlongChannels((*this)[key], input.dim())});
    }
  }

  const std::array<Site, 2>& sites_;
  const Site& site_;
  const Node& node_;
  Values& shapes_;
  std::vector<Node> nodes_;
};

}  // namespace

std::vector<Node> Decompose(const std::array<Site, 2>& sites, std::optional<int> sync_group,
                            Values& shapes) {
  return Decomposer(sites, shapes).Run(sync_group);
}

}  // namespace lockstep
