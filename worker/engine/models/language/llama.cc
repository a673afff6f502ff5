#include "worker/engine/models/language/llama.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/status.h"
#include "worker/engine/models/language/language_model.h"
#include "worker/engine/models/language/rope.h"

namespace lockstep {
namespace {

struct LlamaSettings {
  int64_t vocabulary, width, inner, layers, heads, shared_heads, head_size;
  int64_t padding_token;  // -1 for none.
  std::string activation;
  double epsilon, deviation, attention_dropout;
  bool is_tied, qkv_bias, output_bias, mlp_bias, norms_heads;
  std::vector<int64_t> windows;  // Each layer's window of attention, or 0 for none.
  Rope rope;
};

std::vector<int64_t> ReadWindows(const std::string& family, Settings& s, int64_t layers) {
  std::vector<int64_t> windows(layers);
  if (family == "llama") return windows;
  int64_t window = s.IsNull("sliding_window") ? 0 : s.Integer("sliding_window", 4096);
  if (family == "mistral") {
    s.Require("layer_types", nullptr);
    windows.assign(layers, window);
    return windows;
  }
  if (!s.Flag("use_sliding_window", false)) window = 0;
  const int64_t full_layers = s.Integer("max_window_layers", 28, 0);
  const Json& types = s.Get("layer_types");
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != layers)) {
    s.Fail("layer_types", absl::StrCat("it must list ", layers, " layers"));
    return windows;
  }
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool slides = types.is_null() ? layer >= full_layers : types[layer] != "full_attention";
    if (slides && !types.is_null() && (types[layer] != "sliding_attention" || window == 0)) {
      s.Fail("layer_types",
             "each must be full_attention or, with use_sliding_window, sliding_attention");
    }
    windows[layer] = slides ? window : 0;
  }
  return windows;
}

LlamaSettings Read(const std::string& family, Settings& s, at::ScalarType dtype) {
  const bool is_llama = family == "llama";
  const bool is_qwen = family.starts_with("qwen");
  LlamaSettings c = {};
  c.vocabulary = s.Integer("vocab_size", is_qwen ? 151936 : 32000);
  c.width = s.Integer("hidden_size", 4096);
  c.inner = s.Integer("intermediate_size", is_llama ? 11008 : is_qwen ? 22016 : 14336);
  c.layers = s.Integer("num_hidden_layers", 32, 1, kMaxLayers);
  c.heads = s.Integer("num_attention_heads", 32, 1, 1 << 12);
  // A null means a value that follows from the others. Not every family's class takes the null, so
  // the export's config does without it.
  if (s.IsNull("num_key_value_heads")) s.Replace("num_key_value_heads", c.heads);
  if (s.IsNull("head_dim") && family != "qwen3") s.Erase("head_dim");
  c.shared_heads = s.Integer("num_key_value_heads", is_llama ? c.heads : is_qwen ? 32 : 8);
  c.head_size = s.Integer("head_dim", family == "qwen3" ? 128 : c.width / c.heads, 1, 1 << 16);
  c.padding_token = -1;
  if (s.Has("pad_token_id")) {
    c.padding_token = s.Integer("pad_token_id", 0, -c.vocabulary, c.vocabulary - 1);
    if (c.padding_token < 0) c.padding_token += c.vocabulary;
  }
  c.activation = ReadActivation(s, "hidden_act", "silu");
  c.epsilon = s.Number("rms_norm_eps", 1e-6);
  c.deviation = DeviationOf(s.Number("initializer_range", 0.02));
  c.attention_dropout = s.Number("attention_dropout", 0, 0, 1);
  c.is_tied = s.Flag("tie_word_embeddings", false);
  c.output_bias = (is_llama || family == "qwen3") && s.Flag("attention_bias", false);
  c.qkv_bias = c.output_bias || family == "qwen2";
  c.mlp_bias = is_llama && s.Flag("mlp_bias", false);
  c.norms_heads = family == "qwen3";
  c.windows = ReadWindows(family, s, c.layers);

  const bool knows_heads = !s.HasFailed("hidden_size") && !s.HasFailed("num_attention_heads");
  if (knows_heads && is_llama && c.width % c.heads != 0) {
    s.Fail("num_attention_heads",
           absl::StrCat("its ", c.heads, " heads must divide hidden_size, ", c.width));
  } else if (knows_heads && (c.head_size == 0 || c.head_size % 2 != 0)) {
    s.Fail("head_dim", absl::StrCat("rotary embedding needs an even head size, not ", c.head_size));
  }
  if (knows_heads && c.heads % c.shared_heads != 0) {
    s.Fail("num_key_value_heads", absl::StrCat("it must divide num_attention_heads, ", c.heads));
  }
  const int64_t positions = s.Integer("max_position_embeddings", is_llama  ? 2048
                                                                 : is_qwen ? 32768
                                                                           : 131072);
  c.rope = ReadRope(s, std::max<int64_t>(c.head_size, 2), positions, dtype);
  return c;
}

class Llama {
 public:
  Llama(LlamaSettings settings, at::ScalarType dtype) : c_(std::move(settings)), b_(dtype) {}

  Model Build() {
    const LanguageInputs in = AddLanguageInputs(b_, c_.vocabulary, Bounds().most);
    b_.BeginUnit("model.embed_tokens");
    const Term tokens = b_.Parameter(
        "model.embed_tokens.weight", {c_.vocabulary, c_.width},
        RandomNormal{c_.deviation, c_.padding_token * c_.width, (c_.padding_token + 1) * c_.width});
    Term x = b_.Call("aten::embedding", {tokens, in.input_ids, c_.padding_token});
    std::map<int64_t, AttentionMask> masks;
    for (const int64_t window : c_.windows) {
      if (!masks.contains(window)) masks[window] = AddCausalMask(b_, in, window);
    }
    PrepareRotation(in);
    for (int64_t layer = 0; layer < c_.layers; ++layer) {
      const std::string path = absl::StrCat("model.layers.", layer);
      b_.BeginUnit(path);
      x = Mlp(path, Attention(path, x, masks[c_.windows[layer]]));
    }
    b_.BeginUnit("lm_head");
    x = Norm("model.norm", x, c_.width);
    Model model =
        FinishWithHead(b_, {c_.vocabulary, c_.width, c_.deviation, c_.is_tied}, x, tokens);
    model.tensor_plan = {
        .column = {"*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj", "lm_head"},
        .row = {"*.o_proj", "*.down_proj", "*.embed_tokens"},
        .heads = c_.shared_heads};
    return model;
  }

 private:
  void PrepareRotation(const LanguageInputs& in) {
    b_.BeginModule("model.rotary_emb");
    const Term frequencies = b_.Constant("model.rotary_emb.inv_freq", c_.rope.frequencies);
    const Term positions = b_.Call("aten::flatten.using_ints", {Positions(b_, in)});
    const Term angles = b_.Call("aten::outer", {positions, frequencies});
    const Term cosines = b_.Call("aten::cos", {angles});
    cosines_ = b_.Call("aten::cat", {std::vector{cosines, cosines}, -1});
    sines_ = b_.Call("aten::sin", {angles});
    if (c_.rope.amplitude == 1) return;
    for (Term* table : {&cosines_, &sines_})
      *table = b_.Call("aten::mul.Scalar", {*table, c_.rope.amplitude});
  }

  Term Attention(const std::string& layer, Term x, AttentionMask mask) {
    const std::string path = layer + ".self_attn";
    const Term normed = Norm(layer + ".input_layernorm", x, c_.width);
    const auto project = [&](const char* name, int64_t heads) {
      return SplitHeads(
          b_, Linear(path + name, normed, c_.width, heads * c_.head_size, c_.qkv_bias), heads);
    };
    Term query = project(".q_proj", c_.heads);
    Term key = project(".k_proj", c_.shared_heads);
    const Term value = project(".v_proj", c_.shared_heads);
    if (c_.norms_heads) {
      query = Norm(path + ".q_norm", query, c_.head_size);
      key = Norm(path + ".k_norm", key, c_.head_size);
    }
    b_.BeginModule(path);
    query = b_.Call("lockstep::rotate", {query, cosines_, sines_});
    key = b_.Call("lockstep::rotate", {key, cosines_, sines_});
    const double scale = 1 / std::sqrt(static_cast<double>(c_.head_size));
    const Term mixed = Attend(b_, query, key, value, mask, c_.attention_dropout, scale);
    const Term out =
        Linear(path + ".o_proj", mixed, c_.heads * c_.head_size, c_.width, c_.output_bias);
    return b_.Call("aten::add.Tensor", {x, out});
  }

  Term Mlp(const std::string& layer, Term x) {
    const std::string path = layer + ".mlp";
    const Term normed = Norm(layer + ".post_attention_layernorm", x, c_.width);
    const Term gate = Linear(path + ".gate_proj", normed, c_.width, c_.inner, c_.mlp_bias);
    const Term up = Linear(path + ".up_proj", normed, c_.width, c_.inner, c_.mlp_bias);
    b_.BeginModule(path);
    const Term gated = c_.activation == "silu" || c_.activation == "swish"
                           ? b_.Call("lockstep::swiglu", {gate, up})
                           : b_.Call("aten::mul.Tensor", {Activate(b_, c_.activation, gate), up});
    return b_.Call("aten::add.Tensor",
                   {x, Linear(path + ".down_proj", gated, c_.inner, c_.width, c_.mlp_bias)});
  }

  Term Linear(const std::string& path, Term x, int64_t in, int64_t out, bool has_bias) {
    b_.BeginModule(path);
    const Term weight = b_.Parameter(path + ".weight", {out, in}, RandomNormal{c_.deviation});
    if (!has_bias) return b_.Call("aten::linear", {x, weight});
    return b_.Call("aten::linear", {x, weight, b_.Parameter(path + ".bias", {out}, 0.0)});
  }

  Term Norm(const std::string& path, Term x, int64_t width) {
    b_.BeginModule(path);
    return b_.Call("lockstep::rms_norm",
                   {x, b_.Parameter(path + ".weight", {width}, 1.0), c_.epsilon});
  }

  LlamaSettings c_;
  Builder b_;
  Term cosines_;
  Term sines_;
};

}  // namespace

absl::StatusOr<Model> BuildLlama(const std::string& family, Settings& settings,
                                 at::ScalarType dtype) {
  LlamaSettings read = Read(family, settings, dtype);
  RETURN_IF_ERROR(settings.status());
  return Llama(std::move(read), dtype).Build();
}

}  // namespace lockstep
