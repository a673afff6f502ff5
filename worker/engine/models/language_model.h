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

LanguageInputs AddLanguageInputs(Builder& b, int64_t vocabulary, int64_t max_length);

// Of each token: [length] if all rows have the same, and else [rows, length].
Term Positions(Builder& b, const LanguageInputs& in);

// What each token may attend to; see graph/attention.h.
struct Reach {
  Term mask;
  Term borders;
};

// A `window` of 0 is none.
Reach CausalReach(Builder& b, const LanguageInputs& in, int64_t window);

// [rows, length, heads × size] to [rows, heads, length, size].
Term SplitHeads(Builder& b, Term x, int64_t heads);

// Causal attention of split heads, which gives [rows, length, heads × size].
Term Attend(Builder& b, Term query, Term key, Term value, Reach reach, double dropout,
            double scale);

// Reads the name of an activation function; `usual` is the default.
std::string ReadActivation(Settings& settings, const std::string& key, const std::string& usual);
Term Activate(Builder& b, const std::string& activation, Term x);

// Adds the output matrix, which is `embedding` if the two are tied, and the next-token loss.
struct Head {
  int64_t vocabulary = 0;
  int64_t width = 0;
  double deviation = 0;
  bool is_tied = false;
};
Model FinishWithHead(Builder& b, const Head& head, Term hidden, Term embedding, Term labels);

}  // namespace lockstep
