// What the built-in causal language models share. Names and maths are those of Transformers.
#pragma once

#include <cstdint>
#include <string>

#include "worker/engine/models/builder.h"
#include "worker/engine/models/settings.h"

namespace lockstep {

inline constexpr int64_t kMaxLayers = 4096;

struct LanguageInputs {
  Term input_ids;
  Term labels;
  Term attention_mask;
  Term position_ids;
};

// Only the loss reads `labels`. They are added here, as a micro-batch holds the inputs in this
// order.
LanguageInputs AddLanguageInputs(Builder& b, int64_t vocabulary, int64_t max_length);

// Returns each token's position. The shape is [length] if all rows are alike, or [rows, length].
Term Positions(Builder& b, const LanguageInputs& in);

// Says which tokens each token may attend to; see lockstep::causal_mask in ops/attention.h.
struct AttentionMask {
  Term dense;
  Term borders;
  int64_t window = 0;
};

// Each token sees the last `window` tokens of its document, or all earlier ones if `window` is 0.
AttentionMask AddCausalMask(Builder& b, const LanguageInputs& in, int64_t window);

// Turns [rows, length, heads × size] into [rows, heads, length, size].
Term SplitHeads(Builder& b, Term x, int64_t heads);

// Applies causal attention to split heads, and returns [rows, length, heads × size].
Term Attend(Builder& b, Term query, Term key, Term value, AttentionMask mask, double dropout,
            double scale);

// Reads the name of an activation function; `usual` is the default.
std::string ReadActivation(Settings& settings, const std::string& key, const std::string& usual);
Term Activate(Builder& b, const std::string& activation, Term x);

// Returns the deviation of the initial weights of an nn.Linear or nn.Embedding, for which
// Transformers takes an initializer_range of 0 to mean its default.
inline double DeviationOf(double initializer_range) {
  return initializer_range == 0 ? 0.02 : initializer_range;
}

struct Head {
  int64_t vocabulary = 0;
  int64_t width = 0;
  double deviation = 0;
  bool is_tied = false;
};

// Adds the output matrix, which is `embedding` if the two are tied, and ends the model in its
// logits.
Model FinishWithHead(Builder& b, const Head& head, Term hidden, Term embedding);

}  // namespace lockstep
