#include "worker/engine/models/language/language_model.h"

namespace lockstep {

LanguageInputs AddLanguageInputs(Builder& b, int64_t vocabulary, int64_t max_length) {
  const std::vector<Bounds> shape = {Bounds(), {2, max_length}};
  const Bounds ids = {0, vocabulary - 1};
  return {b.AddInput({.name = "input_ids", .shape = shape, .elements = ids}),
          b.AddInput({.name = "labels",
                      .shape = shape,
                      .elements = ids,
                      .is_label = true,
                      .has_first_shape = true}),
          b.AddInput({.name = "attention_mask",
                      .shape = shape,
                      .elements = {0, 1},
                      .has_first_shape = true,
                      .is_optional = true}),
          b.AddInput({.name = "position_ids",
                      .shape = shape,
                      .elements = {0, max_length - 1},
                      .has_first_shape = true,
                      .is_optional = true})};
}

Term Positions(Builder& b, const LanguageInputs& in) {
  return b.Call("lockstep::positions", {in.input_ids, in.position_ids});
}

AttentionMask AddCausalMask(Builder& b, const LanguageInputs& in, int64_t window) {
  const std::vector<Term> results = b.CallForList(
      2, "lockstep::causal_mask",
      {in.input_ids, in.attention_mask, in.position_ids, window, Argument::kDocuments});
  return {results[0], results[1], window};
}

Term SplitHeads(Builder& b, Term x, int64_t heads) {
  return b.Call("aten::transpose.int",
                {b.Call("aten::unflatten.int", {x, -1, Ints{heads, -1}}), 1, 2});
}

Term Attend(Builder& b, Term query, Term key, Term value, AttentionMask mask, double dropout,
            double scale) {
  const Term heads =
      b.Call("lockstep::attention",
             {query, key, value, mask.dense, dropout, /*is_causal=*/true, scale,
              /*enable_gqa=*/true, Argument::kTraining, Argument::kRandomKey, mask.borders},
             {{"window", Argument::Constant(mask.window)}});
  return b.Call("aten::flatten.using_ints", {b.Call("aten::transpose.int", {heads, 1, 2}), 2});
}

std::string ReadActivation(Settings& settings, const std::string& key, const std::string& usual) {
  std::vector<std::string> names = {"gelu", "gelu_new", "gelu_pytorch_tanh",
                                    "relu", "silu",     "swish"};
  std::erase(names, usual);
  names.insert(names.begin(), usual);
  return settings.Choice(key, names);
}

Term Activate(Builder& b, const std::string& activation, Term x) {
  if (activation == "relu") return b.Call("aten::relu", {x});
  if (activation == "silu" || activation == "swish") return b.Call("aten::silu", {x});
  return b.Call("aten::gelu", {x, std::string(activation == "gelu" ? "none" : "tanh")});
}

Model FinishWithHead(Builder& b, const Head& head, Term hidden, Term embedding) {
  b.BeginModule("lm_head");
  Term weight = embedding;
  if (head.is_tied) {
    b.Tie(embedding, "lm_head.weight");
  } else {
    weight =
        b.Parameter("lm_head.weight", {head.vocabulary, head.width}, RandomNormal{head.deviation});
  }
  const Term rows = b.Call("aten::flatten.using_ints", {hidden, 0, 1});
  b.AddOutput(kLogitsOutput, b.Call("aten::linear", {rows, weight}),
              {Bounds(), {head.vocabulary, head.vocabulary}});
  return b.FinishWithoutLoss();
}

}  // namespace lockstep
