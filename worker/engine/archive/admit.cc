#include "worker/engine/archive/admit.h"

#include "absl/strings/strip.h"
#include "common/status.h"
#include "worker/engine/graph/editor.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {
namespace {

const Argument kKey = {.kind = Argument::kRandomKey};
const Argument kTraining = {.kind = Argument::kTraining};

Argument Constant(c10::IValue value) { return Argument::Constant(std::move(value)); }

bool IsFalse(const Argument* flag) {
  return flag != nullptr && flag->constant.isBool() && !flag->constant.toBool();
}

bool IsZero(const Argument* number) {
  return number != nullptr && number->constant.isScalar() && number->constant.toScalar().equal(0);
}

// Makes the training flag of a norm or a random operator follow the mode, unless it is off.
void FollowMode(Node& node) {
  // A norm with no running statistics uses the batch's in either mode.
  const Argument* statistics = FindArgument(node, "running_mean");
  if (statistics != nullptr && statistics->kind != Argument::kValue) return;
  const bool is_norm = statistics != nullptr;
  for (const char* name : {"train", "training", "use_input_stats"}) {
    Argument* flag = FindArgument(node, name);
    if (flag == nullptr || IsFalse(flag)) continue;
    if (is_norm || node.op.hasTag(at::Tag::nondeterministic_seeded)) *flag = kTraining;
  }
}

// Whether a stock operator that LibTorch tags as random is switched off by its arguments.
bool DrawsNothing(const Node& node) {
  return IsFalse(FindArgument(node, "train")) || IsFalse(FindArgument(node, "training")) ||
         IsZero(FindArgument(node, "dropout")) || IsZero(FindArgument(node, "dropout_p")) ||
         IsZero(FindArgument(node, node.op.traits().dropout_argument));
}

// This and RewriteDraw append the nodes that replace `node`, or return false if they do not apply.
bool RewriteDropout(std::string_view name, const Node& node, GraphEditor& editor) {
  const std::string_view base = absl::StripSuffix(name, "_");
  const auto given = [&](std::string_view key) { return ArgumentNamed(node, key); };
  const auto dropout = [&](const Argument& input) {
    return editor.Call("lockstep::dropout", {input, given("p"), given("train"),
                                             Constant(base == "feature_dropout"), kKey});
  };
  if (base == "dropout" || base == "feature_dropout") {
    const Argument& input = node.arguments[0];
    const Argument dropped = dropout(input);
    if (base != name) editor.Call("aten::copy_", {input, dropped});
  } else if (name == "native_dropout") {
    const Argument scales = dropout(editor.Call("aten::ones_like", {given("input")}));
    editor.Call("aten::ne.Scalar", {scales, Constant(0)});
    editor.Yield(node.results.at(1));
    editor.Call("aten::mul.Tensor", {given("input"), scales});
  } else if (name == "scaled_dot_product_attention") {
    editor.Call("lockstep::attention", {given("query"), given("key"), given("value"),
                                        given("attn_mask"), given("dropout_p"), given("is_causal"),
                                        given("scale"), given("enable_gqa"), kTraining, kKey});
  } else {
    return false;
  }
  editor.Yield(node.results.at(0));
  return true;
}

// Returns the tensor that a draw fills: the argument of an in-place operator, and else a new one.
Argument TargetOf(std::string_view name, const Node& node, GraphEditor& editor) {
  if (name.ends_with('_')) return ArgumentNamed(node, "self");
  NamedArguments options;
  for (const char* key : {"dtype", "device"}) {
    if (const Argument* option = FindArgument(node, key)) options[key] = *option;
  }
  if (FindArgument(node, "self") != nullptr)
    return editor.Call("aten::empty_like", {ArgumentNamed(node, "self")}, options);
  return editor.Call("aten::empty.memory_format", {ArgumentNamed(node, "size")}, options);
}

bool RewriteDraw(std::string_view name, const Node& node, GraphEditor& editor) {
  const auto given = [&](const char* key, double usual) {
    const Argument* argument = FindArgument(node, key);
    return argument != nullptr ? *argument : Constant(usual);
  };
  const auto fill = [&](const Argument& target, Distribution::Kind kind, Argument a, Argument b) {
    return editor.Call("lockstep::fill_random_",
                       {target, Constant(int64_t{kind}), std::move(a), std::move(b), kKey});
  };
  const std::string_view base = absl::StripSuffix(absl::StripSuffix(name, "_"), "_like");
  const std::string& overload = node.op.schema().overload_name();
  if (overload.find("out") != std::string::npos) return false;
  if (base == "rand" || base == "uniform") {
    fill(TargetOf(name, node, editor), Distribution::kUniform, given("from", 0), given("to", 1));
  } else if (base == "randn" || name == "normal_" || name == "normal_functional" ||
             (name == "normal" && overload == "float_float")) {
    fill(TargetOf(name, node, editor), Distribution::kNormal, given("mean", 0), given("std", 1));
  } else if (base == "randint" && overload != "Tensor") {
    fill(TargetOf(name, node, editor), Distribution::kIntegers, given("low", 0),
         ArgumentNamed(node, "high"));
  } else if (base == "bernoulli") {
    const Argument* p = FindArgument(node, "p");
    const Argument unit = editor.Call("aten::empty_like", {ArgumentNamed(node, "self")},
                                      {{"dtype", Constant(at::kFloat)}});
    const Argument drawn = fill(unit, Distribution::kUniform, Constant(0), Constant(1));
    const Argument hits =
        editor.Call("aten::lt.Tensor", {drawn, p != nullptr ? *p : ArgumentNamed(node, "self")});
    editor.Call("aten::copy_", {TargetOf(name, node, editor), hits});
  } else {
    return false;
  }
  editor.Yield(node.results.at(0));
  return true;
}

}  // namespace

absl::Status Admit(Node node, Graph& graph) {
  const std::string_view name = absl::StripPrefix(node.op.schema().name(), "aten::");
  if (node.op.traits().reaches_outside) {
    return BadInput(Describe(node),
                    " reaches outside its tensors, which an archive may not; remove it");
  }
  // The dtype and the device that it asserts are the job's to choose.
  if (name == "_assert_tensor_metadata") return absl::OkStatus();
  FollowMode(node);
  // Gradients travel in dense buckets, and have the same values either way.
  for (const char* flag : {"sparse", "sparse_grad"}) {
    if (Argument* is_sparse = FindArgument(node, flag)) *is_sparse = Constant(false);
  }
  if (node.op.traits().autocast == OperatorTraits::Autocast::kSuspended)
    node.follows_autocast = false;
  GraphEditor editor(graph, NodeAttributes::Of(node));
  if (node.op.hasTag(at::Tag::nondeterministic_seeded)) {
    if (RewriteDropout(name, node, editor) || RewriteDraw(name, node, editor))
      return absl::OkStatus();
    if (!DrawsNothing(node)) {
      return BadInput(Describe(node),
                      " draws random numbers that would change with the mesh; build it ",
                      "from dropout, rand, randn, randint and bernoulli, or set its dropout to 0");
    }
  }
  editor.Append(std::move(node));
  return absl::OkStatus();
}

}  // namespace lockstep
