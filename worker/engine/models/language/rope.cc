#include "worker/engine/models/language/rope.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>

#include <cmath>
#include <numbers>

#include "common/elementary.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {
namespace {

// Returns the length at which the model was first trained. Transformers prefers the value at the
// top level of the config.
double OriginalLength(Settings& settings, Settings& rope, int64_t max_positions) {
  const std::string key = "original_max_position_embeddings";
  return static_cast<double>(settings.Integer(key, rope.Integer(key, max_positions)));
}

// Divides by `factor` the frequencies whose wavelength is long compared with the original training
// length, keeps those with a short one, and blends the two in between.
at::Tensor ScaleAsLlama3(Settings& settings, Settings& rope, const at::Tensor& frequencies,
                         int64_t max_positions) {
  for (const char* key : {"low_freq_factor", "high_freq_factor"}) {
    if (!rope.Has(key)) rope.Fail(key, "llama3 scaling needs it");
  }
  const double factor = rope.Number("factor", 1, 1);
  const double low = rope.Number("low_freq_factor", 1);
  const double high = rope.Number("high_freq_factor", 4);
  if (high <= low) rope.Fail("high_freq_factor", "it must be above low_freq_factor");
  const double length = OriginalLength(settings, rope, max_positions);
  const at::Tensor turns = frequencies.mul(length / (2 * std::numbers::pi));
  const at::Tensor kept = turns.sub(low).div(high - low).clamp(0, 1);
  return frequencies.div(factor).lerp(frequencies, kept);
}

// Peng et al., "YaRN: efficient context window extension of large language models". Frequencies
// that make more than beta_fast turns in the original length are kept, and those that make fewer
// than beta_slow are divided by `factor`. The blend in between is linear in the frequency's index.
Rope ScaleAsYarn(Settings& settings, Settings& rope, const at::Tensor& frequencies, double theta,
                 int64_t max_positions) {
  // Transformers takes a null or a 0 for a setting that is not given.
  const auto given = [&](const char* key, double usual) {
    const double number = rope.Has(key) ? rope.Number(key, usual) : 0;
    return number == 0 ? usual : number;
  };
  const double length = OriginalLength(settings, rope, max_positions);
  const double factor = rope.IsNull("factor") ? static_cast<double>(max_positions) / length
                                              : rope.Number("factor", 1, 1);
  const auto pairs = static_cast<double>(frequencies.numel());
  const auto index_with = [&](double turns) {
    return pairs * Log(length / (2 * std::numbers::pi * turns)) / Log(theta);
  };
  const bool rounds = rope.Flag("truncate", true);
  const double fast = index_with(given("beta_fast", 32));
  const double slow = index_with(given("beta_slow", 1));
  const double first = std::max(rounds ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rounds ? std::ceil(slow) : slow, 2 * pairs - 1);
  const at::Tensor divided = at::arange(frequencies.numel(), frequencies.options())
                                 .sub(first)
                                 .div(last == first ? 0.001 : last - first)
                                 .clamp(0, 1);

  const auto gain = [&](double weight) { return 1 + 0.1 * weight * Log(std::max(factor, 1.0)); };
  const double own = given("mscale", 0);
  const double common = given("mscale_all_dim", 0);
  const double usual = own != 0 && common != 0 ? gain(own) / gain(common) : gain(1);
  return {frequencies.lerp(frequencies.div(factor), divided),
          rope.Has("attention_factor") ? rope.Number("attention_factor", usual) : usual};
}

}  // namespace

Rope ReadRope(Settings& settings, int64_t head_size, int64_t max_positions, at::ScalarType dtype) {
  // The frequencies are computed before a run's arithmetic is chosen, so they must suit either.
  const PortableScope portable;
  settings.Has("rope_parameters");
  const std::string key = settings.Get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const Json& given = settings.Get(key);
  if (!given.is_null() && !given.is_object()) settings.Fail(key, "it must be a mapping");
  Settings rope(given.is_object() ? given : Json::object(), key + ".");
  settings.Require("partial_rotary_factor", 1);
  rope.Require("partial_rotary_factor", 1);

  // A null at the top level is harmless where the mapping has the value.
  if (rope.Has("rope_theta") && settings.IsNull("rope_theta")) settings.Erase("rope_theta");
  const double theta = rope.Number("rope_theta", settings.Number("rope_theta", 10000, 1), 1);
  const at::Tensor exponents = at::arange(0, head_size, 2, dtype).div(head_size);
  at::Tensor frequencies = at::pow(theta, exponents).reciprocal();
  rope.Has("type");
  const std::string type_key = rope.Has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.Choice(type_key, {"default", "linear", "llama3", "yarn"});
  if (type != "default" && !rope.Has("factor") && !(type == "yarn" && rope.IsNull("factor")))
    rope.Fail("factor", type + " scaling needs it");
  if (type == "linear") frequencies = frequencies.div(rope.Number("factor", 1, 1));
  if (type == "llama3") frequencies = ScaleAsLlama3(settings, rope, frequencies, max_positions);
  Rope result = type == "yarn" ? ScaleAsYarn(settings, rope, frequencies, theta, max_positions)
                               : Rope{frequencies};
  for (const auto& [name, value] : rope.config().items()) {
    if (!rope.known_keys().contains(name) && !value.is_null() && !rope.HasFailed(type_key)) {
      rope.Fail(name, type + " rotary embedding has no such setting");
    }
  }
  settings.TakeFailures(rope);
  if (given.is_object()) settings.Replace(key, rope.config());
  return result;
}

}  // namespace lockstep
