#include "worker/engine/portable/attention.h"

#include <ATen/ExpandUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include <atomic>
#include <limits>

#include "worker/engine/portable/loops/attention.h"
#include "worker/engine/portable/reals.h"

namespace lockstep {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor WideHeads(const Tensor& x) {
  const Tensor wide = Widened(x);
  return wide.stride(3) == 1 ? wide : wide.clone(at::MemoryFormat::Contiguous);
}

// Keeps the heads of a token together in memory, as the projections around attention do.
Tensor EmptyHeads(const Tensor& like, int64_t size) {
  return like.new_empty({like.size(0), like.size(2), like.size(1), size}).transpose(1, 2);
}

template <typename Element>
HeadsView<Element> HeadsOf(const Tensor& x) {
  if (!x.defined()) return {};
  return {x.data_ptr<std::remove_const_t<Element>>(), x.stride(0), x.stride(1), x.stride(2)};
}

// The operands of the forward or the backward, in the form that the loops take.
class AttentionCall {
 public:
  AttentionCall(const variable_list& operands, AttentionSettings settings)
      : query(WideHeads(operands[0])),
        key(WideHeads(operands[1])),
        value(WideHeads(operands[2])),
        sinks_(operands[3].defined() ? Widened(operands[3], query.scalar_type()).contiguous()
                                     : Tensor()),
        settings_(std::move(settings)) {
    if (Tensor& mask = settings_.mask; mask.defined()) {
      if (mask.scalar_type() == at::kBool) {
        mask = query.new_zeros(mask.sizes())
                   .masked_fill_(mask.logical_not(), -std::numeric_limits<double>::infinity());
      }
      mask = Widened(mask, query.scalar_type())
                 .expand(at::infer_size(mask.sizes(), {key.size(2)}))
                 .contiguous()
                 .expand({query.size(0), query.size(1), query.size(2), key.size(2)});
    }
  }

  template <typename Real>
  AttentionProblem<Real> Problem(const Tensor& output, const Tensor& statistics) const {
    return {query.size(3),
            value.size(3),
            query.size(1) / key.size(1),
            HeadsOf<const Real>(query),
            HeadsOf<const Real>(key),
            HeadsOf<const Real>(value),
            HeadsOf<Real>(output),
            HeadsOf<Real>(statistics),
            static_cast<Real>(settings_.scale),
            settings_.is_causal,
            settings_.window,
            static_cast<Real>(settings_.softcap),
            sinks_.defined() ? sinks_.const_data_ptr<Real>() : nullptr,
            HeadsOf<const Real>(settings_.mask),
            HeadsOf<const int64_t>(settings_.dropout_indices),
            settings_.dropout_key,
            settings_.dropout_factors};
  }

  // Calls body(document, head, scratch) for each document and each of `heads`. Documents differ in
  // length, so each thread takes the next one when it is free.
  template <typename Real, typename Body>
  void ForEachHead(int64_t heads, Body body) const {
    const std::vector<Document> documents = Documents();
    const int64_t tasks = std::ssize(documents) * heads;
    const int64_t threads = std::min<int64_t>(
        {at::get_num_threads(), tasks, query.numel() * key.size(2) / 16 / kElementsPerThread + 1});
    const Tensor scratch =
        query.new_empty({threads, AttentionScratchSize(key.size(2), key.size(3), value.size(3))});
    std::atomic<int64_t> next = 0;
    InParallel(threads, kElementsPerThread, [&](int64_t thread, int64_t) {
      for (int64_t task = next++; task < tasks; task = next++)
        body(documents[task / heads], task % heads,
             scratch.data_ptr<Real>() + thread * scratch.stride(0));
    });
  }

  Tensor query, key, value;

 private:
  std::vector<Document> Documents() const {
    const int64_t length = query.size(2);
    std::vector<Document> documents;
    if (!settings_.borders.defined()) {
      for (int64_t sample = 0; sample < query.size(0); ++sample)
        documents.push_back({sample, 0, length, key.size(2)});
      return documents;
    }
    const Tensor borders = settings_.borders.to(at::kLong).contiguous();
    int64_t begin = 0;
    for (const int64_t end : std::span(borders.const_data_ptr<int64_t>(), borders.numel())) {
      if (end == begin) continue;
      TORCH_CHECK(begin < end && begin / length == (end - 1) / length && length == key.size(2),
                  "the borders of the documents do not fit the rows");
      documents.push_back({begin / length, begin % length, end - begin, end - begin});
      begin = end;
    }
    TORCH_CHECK(begin == query.size(0) * length, "the documents do not fill the rows");
    return documents;
  }

  Tensor sinks_;
  AttentionSettings settings_;
};

// Lets autograd keep the settings.
struct SavedSettings : torch::CustomClassHolder {
  explicit SavedSettings(AttentionSettings saved) : settings(std::move(saved)) {}
  AttentionSettings settings;
};

struct OwnAttention : torch::autograd::Function<OwnAttention> {
  // NOLINTNEXTLINE(readability-identifier-naming)
  static Tensor forward(AutogradContext* context, const Tensor& query, const Tensor& key,
                        const Tensor& value, const std::optional<Tensor>& sinks,
                        const AttentionSettings& settings) {
    variable_list saved = {query, key, value, sinks.value_or(Tensor())};
    const AttentionCall call(saved, settings);
    const Tensor wide = EmptyHeads(call.query, value.size(3));
    const Tensor statistics = wide.new_empty({query.size(0), query.size(1), query.size(2), 2});
    WithRealOf(wide, [&]<typename Real>(Real) {
      const AttentionProblem<Real> problem = call.Problem<Real>(wide, statistics);
      call.ForEachHead<Real>(query.size(1),
                             [&](const Document& document, int64_t head, Real* room) {
                               AttendForward(problem, document, head, room);
                             });
    });
    // A view that is made here could not be written in place later.
    Tensor output = wide.to(query.scalar_type()).variable_data();
    saved.insert(saved.end(), {output, statistics});
    context->save_for_backward(saved);
    context->saved_data["settings"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedSettings>(settings));
    return output;
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "portable attention has no second derivative");
    const variable_list saved = context->get_saved_variables();
    const AttentionCall call(saved, c10::static_intrusive_pointer_cast<SavedSettings>(
                                        context->saved_data["settings"].toCapsule())
                                        ->settings);
    const Tensor output = WideHeads(saved[4]);
    const Tensor of_output = WideHeads(gradients[0]);
    variable_list results(5);
    results[0] = EmptyHeads(call.query, call.query.size(3));
    results[1] = EmptyHeads(call.key, call.key.size(3));
    results[2] = EmptyHeads(call.value, call.value.size(3));
    const Tensor of_sinks = saved[3].defined() ? EmptyHeads(call.query, 1) : Tensor();
    WithRealOf(output, [&]<typename Real>(Real) {
      const AttentionProblem<Real> problem = call.Problem<Real>(output, saved[5]);
      const AttentionGradients<Real> places = {HeadsOf<const Real>(of_output),
                                               HeadsOf<Real>(results[0]), HeadsOf<Real>(results[1]),
                                               HeadsOf<Real>(results[2]), HeadsOf<Real>(of_sinks)};
      call.ForEachHead<Real>(call.key.size(1),
                             [&](const Document& document, int64_t head, Real* room) {
                               AttendBackward(problem, places, document, head, room);
                             });
    });
    if (of_sinks.defined()) results[3] = of_sinks.sum({0, 2, 3}).view(saved[3].sizes());
    return results;
  }
};

}  // namespace

Tensor PortableAttention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& sinks, const AttentionSettings& settings) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4 &&
                  key.sizes().slice(0, 3) == value.sizes().slice(0, 3) && key.numel() > 0 &&
                  key.size(0) == query.size(0) && query.size(1) % key.size(1) == 0 &&
                  key.size(3) == query.size(3) && (!sinks || sinks->numel() == query.size(1)),
              "queries of ", query.sizes(), ", keys of ", key.sizes(), " and values of ",
              value.sizes(), " do not fit one another");
  TORCH_CHECK(key.dtype() == query.dtype() && value.dtype() == query.dtype(),
              "the queries, keys and values differ in dtype");
  return OwnAttention::apply(query, key, value, sinks, settings);
}

}  // namespace lockstep
