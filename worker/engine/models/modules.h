// Modules of torch.nn that several models use, with PyTorch's names and initial values.

#pragma once

#include "worker/engine/models/builder.h"

namespace lockstep {

// Holds several batches that pass through the same modules, one after another.
using Terms = std::vector<Term>;

// Adds the parameters of a linear or convolution layer, and returns its weight and its bias or
// None.
std::vector<Operand> AddAffine(Builder& b, const std::string& path, const Ints& shape,
                               bool has_bias);
Term AddLinear(Builder& b, const std::string& path, Term x, int64_t in, int64_t out,
               bool has_bias = true);
Terms AddBatchNorm(Builder& b, const std::string& path, Terms xs, int64_t channels);
Term Dropout(Builder& b, Term x, double probability);

}  // namespace lockstep
