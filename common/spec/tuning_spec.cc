#include "common/spec/tuning_spec.h"

#include "common/errors.h"
#include "common/spec/ranges.h"
#include "common/status.h"

namespace lockstep {

void FillTuningDefaults(v1::JobSpec& run) {
  if (run.loss().has_dpo() && !run.loss().dpo().has_beta())
    run.mutable_loss()->mutable_dpo()->set_beta(0.1);
  if (!run.model().has_lora() || run.model().lora().has_from()) return;
  v1::Model::Lora& lora = *run.mutable_model()->mutable_lora();
  if (!lora.has_rank()) lora.set_rank(8);
  if (!lora.has_alpha()) lora.set_alpha(8);
}

absl::Status CheckLora(const v1::Model::Lora& lora) {
  constexpr int kMaxRank = 1 << 14;
  Errors errors;
  if (lora.has_rank()) errors.Check(CheckRange("model.lora.rank", lora.rank(), 1, kMaxRank));
  if (lora.has_alpha()) errors.Check(CheckPositive("model.lora.alpha", lora.alpha()));
  if (!(lora.dropout() >= 0 && lora.dropout() < 1))
    errors.Add("model.lora.dropout is ", lora.dropout(), "; it must be at least 0, and below 1");
  if (lora.has_from() && !lora.targets().empty())
    errors.Add("model.lora.targets has no effect, as model.lora.from decides them; remove it");
  return errors.status();
}

absl::Status CheckDpo(const v1::JobSpec& run) {
  Errors errors;
  errors.Check(CheckPositive("loss.dpo.beta", run.loss().dpo().beta()));
  if (run.model().has_regnet() || !run.model().layers().empty())
    errors.Add("loss.dpo needs a language model");
  if (run.loss().has_whole_batch() || run.loss().has_gradient_penalty())
    errors.Add("loss.dpo goes with neither whole_batch nor gradient_penalty; remove those");
  for (const auto& [field, data] :
       {std::pair{"data", &run.data()}, {"validation.data", &run.validation().data()}}) {
    if (data->packing())
      errors.Add(field, ".packing does not apply to the pairs of loss.dpo; remove it");
    if (data->source_case() == v1::Data::SOURCE_NOT_SET || data->has_dataset() ||
        data->has_prepared())
      continue;
    errors.Add("loss.dpo needs ", field, ".dataset or .prepared, with `chosen` and `rejected`");
  }
  return errors.status();
}

}  // namespace lockstep
