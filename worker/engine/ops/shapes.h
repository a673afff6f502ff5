// The functions that the table of traits names as an operator's `shape` and `multiply_adds`.
#pragma once

#include <vector>

#include "worker/engine/ops/node.h"

namespace lockstep {

std::vector<int64_t> AttentionShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> ChannelNormShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> ClassLossShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> ConvolutionShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> ElementLossShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> EmbeddingShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> GradientShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> PoolingShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> ScalarShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> StatisticsShape(const Node& node, const std::vector<at::Tensor>& reads);
std::vector<int64_t> TallyShape(const Node& node, const std::vector<at::Tensor>& reads);

// Returns the sizes of a node's argument, which are empty if it is no tensor of a known shape.
at::IntArrayRef SizesOfArgument(const Node& node, size_t argument, const Values& shapes);

// Each of these returns 0 if the shape that it needs is unknown.
int64_t WeightFanIn(const Node& node, const Values& shapes);
int64_t HeadMultiplyAdds(const Node& node, const Values& shapes);
int64_t ExpertsMultiplyAdds(const Node& node, const Values& shapes);
int64_t LastSizeOfFirst(const Node& node, const Values& shapes);
int64_t LastSizeOfSecond(const Node& node, const Values& shapes);
int64_t TwiceTheKeys(const Node& node, const Values& shapes);
int64_t ThriceTheKeySize(const Node& node, const Values& shapes);
}  // namespace lockstep
