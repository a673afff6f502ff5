#include "worker/engine/models/vision/layers.h"

#include <numeric>

#include "common/status.h"
#include "worker/engine/models/modules.h"

namespace lockstep {
namespace {

using v1::Layer;

absl::Status AtLeast(int least, std::initializer_list<std::pair<const char*, int>> fields) {
  constexpr int kMost = 1 << 20;
  for (const auto& [name, value] : fields) {
    if (value < least || value > kMost)
      return BadInput(name, " is ", value, "; it must be from ", least, " to ", kMost);
  }
  return absl::OkStatus();
}

int ConvolutionDims(const Layer& layer) {
  return layer.has_conv1d() ? 1 : layer.has_conv2d() ? 2 : layer.has_conv3d() ? 3 : 0;
}

class Sequential {
 public:
  // A loss can differentiate only within a unit, so a model whose input is watched is one unit.
  Sequential(int spatial_dims, bool watches_input, at::ScalarType dtype)
      : b_(dtype), spatial_dims_(spatial_dims), watches_input_(watches_input) {
    b_.BeginUnit("0");
    x_ = b_.AddInput(
        {.name = "input", .dtype = dtype, .shape = std::vector<Bounds>(2 + spatial_dims)});
    if (!watches_input) return;
    x_ = b_.Call("lockstep::watch", {x_});
    b_.AddOutput(kWatchedInputOutput, x_);
  }

  absl::Status Add(const std::string& name, const Layer& layer) {
    const bool has_weight = ConvolutionDims(layer) > 0 || layer.has_linear();
    if (has_weight && channels_ > 0 && !watches_input_) b_.BeginUnit(name);
    b_.BeginModule(name);
    if (const int dims = ConvolutionDims(layer); dims > 0) {
      return Convolve(name, dims,
                      dims == 1   ? layer.conv1d()
                      : dims == 2 ? layer.conv2d()
                                  : layer.conv3d());
    }
    if (layer.has_linear()) return Project(name, layer.linear());
    if (layer.has_group_norm()) return Normalise(name, layer.group_norm());
    if (layer.has_max_pool() || layer.has_avg_pool() || layer.has_global_avg_pool())
      return Pool(layer);
    if (layer.has_batch_norm()) {
      RETURN_IF_ERROR(AtLeast(1, {{"num_features", layer.batch_norm().num_features()}}));
      x_ = AddBatchNorm(b_, name, {x_}, layer.batch_norm().num_features())[0];
      return absl::OkStatus();
    }
    if (layer.has_dropout()) {
      const double p = layer.dropout().has_p() ? layer.dropout().p() : 0.5;
      if (!(p >= 0 && p <= 1)) return BadInput("p is ", p, "; it must be from 0 to 1");
      x_ = Dropout(b_, x_, p);
      return absl::OkStatus();
    }
    if (layer.kind_case() == Layer::KIND_NOT_SET)
      return BadInput("it is empty; name a layer, such as conv2d or relu");
    x_ = b_.Call(
        absl::StrCat("aten::", Layer::descriptor()->FindFieldByNumber(layer.kind_case())->name()),
        {x_});
    return absl::OkStatus();
  }

  absl::StatusOr<Model> Finish() {
    if (channels_ == 0) return BadInput("model.layers has no convolution and no linear layer");
    std::vector<Bounds> shape(2 + spatial_dims_);
    shape[1] = {channels_, channels_};
    b_.AddOutput(kPredictionOutput, x_, std::move(shape));
    return b_.FinishWithoutLoss();
  }

 private:
  absl::Status Convolve(const std::string& name, int dims, const Layer::Convolution& conv) {
    const int groups = conv.has_groups() ? conv.groups() : 1;
    const int stride = conv.has_stride() ? conv.stride() : 1;
    RETURN_IF_ERROR(AtLeast(1, {{"in_channels", conv.in_channels()},
                                {"out_channels", conv.out_channels()},
                                {"kernel_size", conv.kernel_size()},
                                {"stride", stride},
                                {"groups", groups}}));
    RETURN_IF_ERROR(AtLeast(0, {{"padding", conv.padding()}}));
    if (conv.in_channels() % groups != 0 || conv.out_channels() % groups != 0) {
      return BadInput("groups is ", groups, "; it must divide in_channels and out_channels");
    }
    if (dims != spatial_dims_)
      return BadInput("its input has ", spatial_dims_, " spatial dims, not ", dims);
    Ints shape = {conv.out_channels(), conv.in_channels() / groups};
    shape.resize(2 + dims, conv.kernel_size());
    channels_ = conv.out_channels();
    const std::vector<Operand> affine = AddAffine(b_, name, shape, !conv.has_bias() || conv.bias());
    const bool wraps = conv.padding_mode() == Layer::CIRCULAR && conv.padding() > 0;
    if (wraps)
      x_ = b_.Call("aten::pad", {x_, Ints(2 * dims, conv.padding()), std::string("circular")});
    x_ = b_.Call(absl::StrCat("aten::conv", dims, "d"),
                 {x_, affine[0], affine[1], Ints(dims, stride),
                  Ints(dims, wraps ? 0 : conv.padding()), Ints(dims, 1), groups});
    return absl::OkStatus();
  }

  absl::Status Project(const std::string& name, const Layer::Linear& linear) {
    RETURN_IF_ERROR(AtLeast(
        1, {{"in_features", linear.in_features()}, {"out_features", linear.out_features()}}));
    if (spatial_dims_ > 0)
      return BadInput("its input has spatial dims; put global_avg_pool before it");
    channels_ = linear.out_features();
    x_ = AddLinear(b_, name, x_, linear.in_features(), channels_,
                   !linear.has_bias() || linear.bias());
    return absl::OkStatus();
  }

  absl::Status Normalise(const std::string& name, const Layer::GroupNorm& norm) {
    RETURN_IF_ERROR(
        AtLeast(1, {{"num_groups", norm.num_groups()}, {"num_channels", norm.num_channels()}}));
    if (norm.num_channels() % norm.num_groups() != 0)
      return BadInput("num_groups must divide num_channels");
    const Term weight = b_.Parameter(name + ".weight", {norm.num_channels()}, 1.0);
    x_ = b_.Call("aten::group_norm", {x_, norm.num_groups(), weight,
                                      b_.Parameter(name + ".bias", {norm.num_channels()}, 0.0)});
    return absl::OkStatus();
  }

  absl::Status Pool(const Layer& layer) {
    if (spatial_dims_ == 0) return BadInput("its input has no spatial dim to pool");
    if (layer.has_global_avg_pool()) {
      Ints dims(std::exchange(spatial_dims_, 0));
      std::iota(dims.begin(), dims.end(), 2);
      x_ = b_.Call("aten::mean.dim", {x_, dims});
      return absl::OkStatus();
    }
    const int kernel = (layer.has_max_pool() ? layer.max_pool() : layer.avg_pool()).kernel_size();
    RETURN_IF_ERROR(AtLeast(1, {{"kernel_size", kernel}}));
    x_ = b_.Call(absl::StrCat(layer.has_max_pool() ? "aten::max_pool" : "aten::avg_pool",
                              spatial_dims_, "d"),
                 {x_, Ints(spatial_dims_, kernel)});
    return absl::OkStatus();
  }

  Builder b_;
  int spatial_dims_;
  bool watches_input_;
  int64_t channels_ = 0;
  Term x_;
};

}  // namespace

absl::StatusOr<Model> BuildLayers(const v1::Model& spec, bool watches_input, at::ScalarType dtype) {
  const auto first = std::ranges::find_if(spec.layers(), ConvolutionDims);
  Sequential sequence(first == spec.layers().end() ? 0 : ConvolutionDims(*first), watches_input,
                      dtype);
  for (int i = 0; i < spec.layers_size(); ++i) {
    RETURN_IF_ERROR(Within(absl::StrCat("model.layers[", i, "]"),
                           sequence.Add(absl::StrCat(i), spec.layers(i))));
  }
  return sequence.Finish();
}

}  // namespace lockstep
