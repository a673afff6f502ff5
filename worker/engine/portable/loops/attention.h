// Attention and its gradients over raw memory, on one thread. `Real` is float or double.
//
// A query's largest score is found before any weight is computed. Each sum over keys, and in the
// backward each sum over queries, is then a single chain in their order, to which a masked pair
// adds an exact 0. So the bits depend neither on how the work is divided into blocks, nor on where
// a document lies in its row, nor on whether its limits are given as a Document or as a mask.
#pragma once

#include <cstdint>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// A tensor of the shape [samples, heads, tokens, size], whose last dim has the stride 1.
template <typename Element>
struct HeadsView {
  Element* At(int64_t sample, int64_t head, int64_t token) const {
    return data + sample * sample_stride + head * head_stride + token * token_stride;
  }

  Element* data = nullptr;
  int64_t sample_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
};

// The queries and keys of one sample that attend to one another. Both start at the token `first`.
struct Document {
  int64_t sample;
  int64_t first;
  int64_t queries;
  int64_t keys;
};

template <typename Real>
struct AttentionProblem {
  int64_t key_size;
  int64_t value_size;
  // The number of consecutive query heads that share one head of keys and values.
  int64_t group;
  HeadsView<const Real> query, key, value;
  // The forward writes these two and the backward reads them. For each query, `statistics` has its
  // largest score and the reciprocal of its softmax's denominator.
  HeadsView<Real> output, statistics;
  Real scale;
  bool is_causal;
  // The fields below are 0 or null where they do not apply; ops/attention.h describes most.
  int64_t window = 0;
  Real softcap = 0;
  const Real* sinks = nullptr;
  // Is added to the scores. Its last dim runs over the sample's keys.
  HeadsView<const Real> mask = {};
  // For each query, the index in the random tensor of the dropout factor of the sample's first key.
  HeadsView<const int64_t> dropout_indices = {};
  RandomKey dropout_key = {};
  Distribution dropout_factors = {};
};

template <typename Real>
struct AttentionGradients {
  HeadsView<const Real> of_output;
  HeadsView<Real> of_query, of_key, of_value;
  // For each query, the gradient of its head's sink. It is written only if there are sinks.
  HeadsView<Real> of_sinks;
};

// The elements of scratch memory that either function below needs for a document of `keys` keys.
int64_t AttentionScratchSize(int64_t keys, int64_t key_size, int64_t value_size);

template <typename Real>
void AttendForward(const AttentionProblem<Real>& problem, const Document& document, int64_t head,
                   Real* scratch);

// Writes the gradients of one head of keys and values, and of the query heads that share it.
template <typename Real>
void AttendBackward(const AttentionProblem<Real>& problem,
                    const AttentionGradients<Real>& gradients, const Document& document,
                    int64_t shared_head, Real* scratch);

}  // namespace lockstep
