#include "worker/engine/ops/shapes.h"

#include <c10/util/accumulate.h>

#include "worker/engine/ops/experts/experts.h"

namespace lockstep {
namespace {

// `weight` is undefined for pooling.
std::vector<int64_t> WindowedShape(const Node& node, const at::Tensor& input,
                                   const at::Tensor& weight) {
  std::vector<int64_t> shape = input.sizes().vec();
  if (weight.defined()) {
    const int64_t channels = weight.size(1) * SettingAt(node, "groups", 0).value();
    TORCH_CHECK(input.dim() == weight.dim() && shape[1] == channels, "it takes ", weight.dim(),
                " dims with ", channels, " channels, not ", input.sizes());
    shape[1] = weight.size(0);
  }
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    const int64_t kernel =
        weight.defined() ? weight.size(dim) : SettingAt(node, "kernel_size", dim - 2).value();
    const int64_t padded = shape[dim] + 2 * SettingAt(node, "padding", dim - 2).value();
    TORCH_CHECK(padded >= kernel, "its kernel of ", kernel, " is larger than its input, ",
                input.sizes());
    shape[dim] = (padded - kernel) / SettingAt(node, "stride", dim - 2).value_or(kernel) + 1;
  }
  return shape;
}

std::vector<int64_t> LossShape(const at::Tensor& output, at::IntArrayRef wanted,
                               const at::Tensor& target) {
  TORCH_CHECK(wanted == target.sizes(), "an output of ", output.sizes(), " needs a target of ",
              wanted, ", not ", target.sizes());
  return {};
}

int64_t LastSize(at::IntArrayRef sizes) { return sizes.empty() ? 0 : sizes.back(); }

}  // namespace

std::vector<int64_t> AttentionShape(const Node& /*node*/, const std::vector<at::Tensor>& reads) {
  std::vector<int64_t> shape = reads[0].sizes().vec();
  shape.back() = reads[2].size(-1);
  return shape;
}

std::vector<int64_t> ChannelNormShape(const Node& /*node*/, const std::vector<at::Tensor>& reads) {
  TORCH_CHECK(reads[0].size(1) == reads[1].numel(), "it takes ", reads[1].numel(),
              " channels, not ", reads[0].sizes());
  return reads[0].sizes().vec();
}

std::vector<int64_t> ClassLossShape(const Node& /*node*/, const std::vector<at::Tensor>& reads) {
  return LossShape(reads[0], reads[0].select(1, 0).sizes(), reads[1]);
}

std::vector<int64_t> ConvolutionShape(const Node& node, const std::vector<at::Tensor>& reads) {
  return WindowedShape(node, reads[0], reads[1]);
}

std::vector<int64_t> ElementLossShape(const Node& /*node*/, const std::vector<at::Tensor>& reads) {
  return LossShape(reads[0], reads[0].sizes(), reads[1]);
}

std::vector<int64_t> EmbeddingShape(const Node& /*node*/, const std::vector<at::Tensor>& reads) {
  std::vector<int64_t> shape = reads[1].sizes().vec();
  shape.push_back(reads[0].size(1));
  return shape;
}

std::vector<int64_t> GradientShape(const Node& /*node*/, const std::vector<at::Tensor>& reads) {
  return reads[1].sizes().vec();
}

std::vector<int64_t> PoolingShape(const Node& node, const std::vector<at::Tensor>& reads) {
  return WindowedShape(node, reads[0], {});
}

std::vector<int64_t> ScalarShape(const Node& /*node*/, const std::vector<at::Tensor>& /*reads*/) {
  return {};
}

// The targets are the last tensor that such a node reads.
std::vector<int64_t> StatisticsShape(const Node& /*node*/, const std::vector<at::Tensor>& reads) {
  return {1, 2, reads.back().numel()};
}

std::vector<int64_t> TallyShape(const Node& /*node*/, const std::vector<at::Tensor>& /*reads*/) {
  return {2};
}

at::IntArrayRef SizesOfArgument(const Node& node, size_t argument, const Values& shapes) {
  const ValueId value = argument < node.arguments.size() ? node.arguments[argument].value : -1;
  return value >= 0 && shapes[value].isTensor() ? shapes[value].toTensor().sizes()
                                                : at::IntArrayRef();
}

int64_t WeightFanIn(const Node& node, const Values& shapes) {
  const at::IntArrayRef weight = SizesOfArgument(node, 1, shapes);
  return weight.empty() ? 0 : c10::multiply_integers(weight.slice(1));
}

// It counts every token as a target.
int64_t HeadMultiplyAdds(const Node& node, const Values& shapes) {
  const at::IntArrayRef weight = SizesOfArgument(node, 1, shapes);
  if (weight.empty()) return 0;
  return weight[0] * c10::multiply_integers(SizesOfArgument(node, 0, shapes)) /
         shapes[node.results[0]].toTensor().numel();
}

// Each token goes through both maps of each expert that it has chosen.
int64_t ExpertsMultiplyAdds(const Node& node, const Values& shapes) {
  const int64_t width = LastSizeOfFirst(node, shapes);
  if (width == 0) return 0;
  int64_t of_expert = 0;
  for (const size_t stack : {kExpertsUp, kExpertsDown})
    of_expert += c10::multiply_integers(SizesOfArgument(node, stack, shapes).slice(1));
  return LastSize(SizesOfArgument(node, kExpertsChoices, shapes)) * of_expert / width;
}

int64_t LastSizeOfFirst(const Node& node, const Values& shapes) {
  return LastSize(SizesOfArgument(node, 0, shapes));
}

int64_t LastSizeOfSecond(const Node& node, const Values& shapes) {
  return LastSize(SizesOfArgument(node, 1, shapes));
}

// The delta rule reads its state with the key, writes to it, and reads it with the query.
int64_t ThriceTheKeySize(const Node& node, const Values& shapes) {
  return 3 * LastSizeOfSecond(node, shapes);
}

// Attention takes one product for the scores, and one to mix the values.
int64_t TwiceTheKeys(const Node& node, const Values& shapes) {
  const at::IntArrayRef keys = SizesOfArgument(node, 1, shapes);
  return keys.size() > 1 ? 2 * keys.end()[-2] : 0;
}

}  // namespace lockstep
