#include "worker/engine/archive/admit.h"

#include <algorithm>
#include <set>

#include "absl/strings/strip.h"
#include "common/status.h"
#include "worker/engine/archive/emitter.h"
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

// They use files, the terminal or the process's state, or replace or outrun a tensor's memory.
bool ReachesOutside(std::string_view name) {
  static const std::set<std::string_view> kNames = {"from_file",
                                                    "_print",
                                                    "_backward",
                                                    "set",
                                                    "set_",
                                                    "set_data",
                                                    "resize_",
                                                    "resize_as_",
                                                    "_resize_output_",
                                                    "_reshape_alias",
                                                    "_reshape_alias_copy",
                                                    "record_stream",
                                                    "requires_grad_"};
  return kNames.contains(name) || name.starts_with("_cufft_") || name.ends_with("_unsafe");
}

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

bool DrawsNothing(const Node& node, std::string_view name) {
  return IsFalse(FindArgument(node, "train")) || IsFalse(FindArgument(node, "training")) ||
         IsZero(FindArgument(node, "dropout")) || IsZero(FindArgument(node, "dropout_p")) ||
         (name.find("dropout") != std::string_view::npos && IsZero(FindArgument(node, "p")));
}

bool RewriteDropout(std::string_view name, Emitter& e) {
  const std::string_view base = absl::StripSuffix(name, "_");
  const auto dropout = [&](const Argument& input) {
    return e.Call("lockstep::dropout",
                  {input, e["p"], e["train"], Constant(base == "feature_dropout"), kKey});
  };
  if (base == "dropout" || base == "feature_dropout") {
    const Argument& input = e.origin().arguments[0];
    const Argument dropped = dropout(input);
    if (base != name) e.Call("aten::copy_", {input, dropped});
  } else if (name == "native_dropout") {
    const Argument scales = dropout(e.Call("aten::ones_like", {e["input"]}));
    e.Call("aten::ne.Scalar", {scales, Constant(0)});
    e.Yield(1);
    e.Call("aten::mul.Tensor", {e["input"], scales});
  } else if (name == "scaled_dot_product_attention") {
    e.Call("lockstep::attention", {e["query"], e["key"], e["value"], e["attn_mask"], e["dropout_p"],
                                   e["is_causal"], e["scale"], e["enable_gqa"], kTraining, kKey});
  } else {
    return false;
  }
  e.Yield();
  return true;
}

// The tensor that a draw fills: its argument for an in-place operator, else a new one.
Argument TargetOf(std::string_view name, Emitter& e) {
  if (name.ends_with('_')) return e["self"];
  NamedArguments options;
  for (const char* key : {"dtype", "device"}) {
    if (const Argument* option = FindArgument(e.origin(), key)) options[key] = *option;
  }
  if (FindArgument(e.origin(), "self") != nullptr)
    return e.Call("aten::empty_like", {e["self"]}, options);
  return e.Call("aten::empty.memory_format", {e["size"]}, options);
}

bool RewriteDraw(std::string_view name, Emitter& e) {
  const auto given = [&](const char* key, double usual) {
    const Argument* argument = FindArgument(e.origin(), key);
    return argument != nullptr ? *argument : Constant(usual);
  };
  const auto fill = [&](const Argument& target, Distribution::Kind kind, Argument a, Argument b) {
    return e.Call("lockstep::fill_random_",
                  {target, Constant(int64_t{kind}), std::move(a), std::move(b), kKey});
  };
  const std::string_view base = absl::StripSuffix(absl::StripSuffix(name, "_"), "_like");
  const std::string& overload = e.origin().op.schema().overload_name();
  if (overload.find("out") != std::string::npos) return false;
  if (base == "rand" || base == "uniform") {
    fill(TargetOf(name, e), Distribution::kUniform, given("from", 0), given("to", 1));
  } else if (base == "randn" || name == "normal_" || name == "normal_functional" ||
             (name == "normal" && overload == "float_float")) {
    fill(TargetOf(name, e), Distribution::kNormal, given("mean", 0), given("std", 1));
  } else if (base == "randint" && overload != "Tensor") {
    fill(TargetOf(name, e), Distribution::kIntegers, given("low", 0), e["high"]);
  } else if (base == "bernoulli") {
    const Argument* p = FindArgument(e.origin(), "p");
    const Argument unit =
        e.Call("aten::empty_like", {e["self"]}, {{"dtype", Constant(at::kFloat)}});
    const Argument drawn = fill(unit, Distribution::kUniform, Constant(0), Constant(1));
    const Argument hits = e.Call("aten::lt.Tensor", {drawn, p != nullptr ? *p : e["self"]});
    e.Call("aten::copy_", {TargetOf(name, e), hits});
  } else {
    return false;
  }
  e.Yield();
  return true;
}

}  // namespace

absl::Status Admit(Node node, Graph& graph) {
  const std::string_view name = absl::StripPrefix(node.op.schema().name(), "aten::");
  if (ReachesOutside(name)) {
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
  // CUDA's autocast would widen the softmax within it, and its backward would then fail.
  if (name == "_safe_softmax") node.follows_autocast = false;
  if (node.op.hasTag(at::Tag::nondeterministic_seeded)) {
    Emitter emitter(graph, node);
    if (RewriteDropout(name, emitter) || RewriteDraw(name, emitter)) return absl::OkStatus();
    if (!DrawsNothing(node, name)) {
      return BadInput(Describe(node),
                      " draws random numbers that would change with the mesh; build it ",
                      "from dropout, rand, randn, randint and bernoulli, or set its dropout to 0");
    }
  }
  graph.nodes.push_back(std::move(node));
  return absl::OkStatus();
}

}  // namespace lockstep
