#include "worker/engine/models/language/gpt2.h"

#include <cmath>

#include "common/status.h"
#include "worker/engine/models/language/language_model.h"
#include "worker/engine/models/modules.h"

namespace lockstep {
namespace {

// Reads a size that has a name of GPT-2's own and a general one. Transformers prefers the general.
int64_t ReadSize(Settings& s, const char* own, const char* general, int64_t usual,
                 int64_t least = 1, int64_t most = 1 << 24) {
  return s.Integer(general, s.Integer(own, usual, least, most), least, most);
}

class Gpt2 {
 public:
  Gpt2(Settings& s, at::ScalarType dtype)
      : b_(dtype),
        vocabulary_(s.Integer("vocab_size", 50257)),
        positions_(ReadSize(s, "n_positions", "max_position_embeddings", 1024, 2)),
        width_(ReadSize(s, "n_embd", "hidden_size", 768)),
        layers_(ReadSize(s, "n_layer", "num_hidden_layers", 12, 1, kMaxLayers)),
        heads_(ReadSize(s, "n_head", "num_attention_heads", 12)),
        inner_(s.Has("n_inner") ? s.Integer("n_inner", 1) : 4 * width_),
        activation_(ReadActivation(s, "activation_function", "gelu_new")),
        residual_dropout_(s.Number("resid_pdrop", 0.1, 0, 1)),
        embedding_dropout_(s.Number("embd_pdrop", 0.1, 0, 1)),
        attention_dropout_(s.Number("attn_pdrop", 0.1, 0, 1)),
        epsilon_(s.Number("layer_norm_epsilon", 1e-5)),
        deviation_(s.Number("initializer_range", 0.02)),
        scales_by_size_(s.Flag("scale_attn_weights", true)),
        scales_by_layer_(s.Flag("scale_attn_by_inverse_layer_idx", false)),
        is_tied_(s.Flag("tie_word_embeddings", true)) {
    // This changes only how 16-bit floats round.
    s.Flag("reorder_and_upcast_attn", false);
    s.Require("add_cross_attention", false);
    s.Require("pruned_heads", Json::object());
    if (width_ % heads_ != 0 && !s.HasFailed("n_embd") && !s.HasFailed("hidden_size")) {
      s.Fail(s.Has("num_attention_heads") ? "num_attention_heads" : "n_head",
             absl::StrCat("its ", heads_, " heads must divide n_embd, ", width_));
    }
  }

  Model Build() {
    const LanguageInputs in = AddLanguageInputs(b_, vocabulary_, positions_);
    b_.BeginUnit("transformer.wte");
    const RandomNormal normal = {DeviationOf(deviation_)};
    const Term tokens = b_.Parameter("transformer.wte.weight", {vocabulary_, width_}, normal);
    const Term places = b_.Parameter("transformer.wpe.weight", {positions_, width_}, normal);
    Term x = b_.Call("aten::add.Tensor", {b_.Call("aten::embedding", {tokens, in.input_ids}),
                                          b_.Call("aten::embedding", {places, Positions(b_, in)})});
    x = Dropout(b_, x, embedding_dropout_);
    const AttentionMask mask = AddCausalMask(b_, in, /*window=*/0);
    for (int64_t layer = 0; layer < layers_; ++layer) x = Block(layer, x, mask);
    b_.BeginUnit("lm_head");
    x = Norm("transformer.ln_f", x);
    Model model = FinishWithHead(b_, {vocabulary_, width_, normal.deviation, is_tied_}, x, tokens);
    model.tensor_plan = {
        .column = {"*.c_attn", "*.c_fc", "lm_head"}, .row = {"*.c_proj", "*.wte"}, .heads = heads_};
    return model;
  }

 private:
  Term Block(int64_t layer, Term x, AttentionMask mask) {
    const std::string path = absl::StrCat("transformer.h.", layer);
    b_.BeginUnit(path);
    const Term fused =
        Affine(path + ".attn.c_attn", Norm(path + ".ln_1", x), width_, 3 * width_, deviation_);
    b_.BeginModule(path + ".attn");
    std::vector<Term> qkv = b_.CallForList(3, "aten::split.Tensor", {fused, width_, -1});
    for (Term& part : qkv) part = SplitHeads(b_, part, heads_);
    const int64_t head_size = width_ / heads_;
    double scale = scales_by_size_ ? 1 / std::sqrt(static_cast<double>(head_size)) : 1;
    if (scales_by_layer_) scale /= static_cast<double>(layer + 1);
    x = Residual(path + ".attn.c_proj", x,
                 Attend(b_, qkv[0], qkv[1], qkv[2], mask, attention_dropout_, scale), width_);

    const Term wide =
        Affine(path + ".mlp.c_fc", Norm(path + ".ln_2", x), width_, inner_, deviation_);
    return Residual(path + ".mlp.c_proj", x, Activate(b_, activation_, wide), inner_);
  }

  Term Residual(const std::string& path, Term x, Term branch, int64_t branch_width) {
    const double deviation = deviation_ / std::sqrt(2.0 * static_cast<double>(layers_));
    const Term projected = Affine(path, branch, branch_width, width_, deviation);
    return b_.Call("aten::add.Tensor", {x, Dropout(b_, projected, residual_dropout_)});
  }

  // GPT-2 stores its matrices as in × out.
  Term Affine(const std::string& path, Term x, int64_t in, int64_t out, double deviation) {
    b_.BeginModule(path);
    const Term weight = b_.Parameter(path + ".weight", {in, out}, RandomNormal{deviation});
    const Term bias = b_.Parameter(path + ".bias", {out}, 0.0);
    return b_.Call("aten::linear", {x, b_.Call("aten::t", {weight}), bias});
  }

  Term Norm(const std::string& path, Term x) {
    b_.BeginModule(path);
    const Term weight = b_.Parameter(path + ".weight", {width_}, 1.0);
    const Term bias = b_.Parameter(path + ".bias", {width_}, 0.0);
    return b_.Call("aten::layer_norm", {x, Ints{width_}, weight, bias, epsilon_});
  }

  Builder b_;
  int64_t vocabulary_, positions_, width_, layers_, heads_, inner_;
  std::string activation_;
  double residual_dropout_, embedding_dropout_, attention_dropout_, epsilon_, deviation_;
  bool scales_by_size_, scales_by_layer_, is_tied_;
};

}  // namespace

absl::StatusOr<Model> BuildGpt2(Settings& settings, at::ScalarType dtype) {
  Gpt2 model(settings, dtype);
  RETURN_IF_ERROR(settings.status());
  return model.Build();
}

}  // namespace lockstep
