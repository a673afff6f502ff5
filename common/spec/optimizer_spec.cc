#include "common/spec/optimizer_spec.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/spec/ranges.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::Status CheckAdamW(const v1::Optimizer::AdamW& adamw) {
  Errors errors;
  errors.Check(CheckNotNegative("optimizer.adamw.lr", adamw.lr()));
  errors.Check(CheckNotNegative("optimizer.adamw.eps", adamw.eps()));
  errors.Check(CheckNotNegative("optimizer.adamw.weight_decay", adamw.weight_decay()));
  const auto is_beta = [](double beta) { return beta >= 0 && beta < 1; };
  if (adamw.betas_size() != 2 || !std::ranges::all_of(adamw.betas(), is_beta)) {
    errors.Add(
        "optimizer.adamw.betas must be two numbers in [0, 1), such as [0.9, 0.999], but is [",
        absl::StrJoin(adamw.betas(), ", "), "]");
  }
  return errors.status();
}

absl::Status CheckSgd(const v1::Optimizer::Sgd& sgd) {
  Errors errors;
  errors.Check(CheckNotNegative("optimizer.sgd.lr", sgd.lr()));
  errors.Check(CheckNotNegative("optimizer.sgd.momentum", sgd.momentum()));
  errors.Check(CheckNotNegative("optimizer.sgd.dampening", sgd.dampening()));
  errors.Check(CheckNotNegative("optimizer.sgd.weight_decay", sgd.weight_decay()));
  if (sgd.nesterov() && (sgd.momentum() == 0 || sgd.dampening() > 0)) {
    errors.Add("optimizer.sgd.nesterov needs a momentum above 0 and no dampening, but momentum is ",
               sgd.momentum(), " and dampening is ", sgd.dampening());
  } else if (sgd.dampening() > 0 && sgd.momentum() == 0) {
    errors.Add("optimizer.sgd.dampening has no effect without a momentum above 0");
  }
  return errors.status();
}

absl::Status CheckGroup(const std::string& field, const v1::Optimizer::Group& group,
                        bool has_muon) {
  Errors errors;
  if (group.has_muon() && !has_muon)
    errors.Add(field, ".muon has no effect without optimizer.muon");
  if (group.match().empty()) errors.Add(field, ".match is missing; give a list of globs");
  if (group.frozen() && (group.has_muon() || group.has_frozen_steps() || group.has_lr_scale() ||
                         group.has_weight_decay())) {
    errors.Add(field, " is frozen, so its other settings have no effect; remove them");
    return errors.status();
  }
  errors.Check(CheckNotNegative(field + ".weight_decay", group.weight_decay()));
  errors.Check(CheckNotNegative(field + ".lr_scale", group.lr_scale()));
  errors.Check(CheckRange(field + ".frozen_steps", group.frozen_steps(), 0, kMaxSteps));
  return errors.status();
}

absl::Status CheckLarc(const v1::Optimizer& optimizer) {
  if (optimizer.has_adamw()) return BadInput("optimizer.larc works only with optimizer.sgd");
  const v1::Optimizer::Larc& larc = optimizer.larc();
  return AllErrors({CheckPositive("optimizer.larc.trust_coefficient", larc.trust_coefficient()),
                    CheckNotNegative("optimizer.larc.eps", larc.eps())});
}

absl::Status CheckMuon(const v1::Optimizer& optimizer) {
  const v1::Optimizer::Muon& muon = optimizer.muon();
  Errors errors;
  if (!optimizer.has_adamw()) {
    errors.Add("optimizer.muon updates only the hidden matrices; give optimizer.adamw beside it, ",
               "for the embeddings, the head, norms and biases",
               optimizer.has_sgd() ? ", in place of optimizer.sgd" : "");
  } else if (optimizer.adamw().lr() == 0) {
    errors.Add("optimizer.adamw.lr must be above 0 beside optimizer.muon; to keep parameters as ",
               "they are, freeze them in optimizer.groups");
  }
  errors.Check(CheckNotNegative("optimizer.muon.lr", muon.lr()));
  errors.Check(CheckNotNegative("optimizer.muon.weight_decay", muon.weight_decay()));
  errors.Check(CheckBetween("optimizer.muon.momentum", muon.momentum(), 0, 1));
  errors.Check(CheckPositive("optimizer.muon.eps", muon.eps()));
  errors.Check(CheckRange("optimizer.muon.ns_steps", muon.ns_steps(), 0, 99));
  const auto is_finite = [](double number) { return std::isfinite(number); };
  if (muon.ns_coefficients_size() != 3 || !std::ranges::all_of(muon.ns_coefficients(), is_finite)) {
    errors.Add("optimizer.muon.ns_coefficients must be three numbers, such as ",
               "[3.4445, -4.775, 2.0315], but is [", absl::StrJoin(muon.ns_coefficients(), ", "),
               "]");
  }
  return errors.status();
}

void FillMuonDefaults(v1::Optimizer::Muon& muon) {
  if (!muon.has_lr()) muon.set_lr(1e-3);
  if (!muon.has_weight_decay()) muon.set_weight_decay(0.1);
  if (!muon.has_momentum()) muon.set_momentum(0.95);
  if (!muon.has_nesterov()) muon.set_nesterov(true);
  if (!muon.has_eps()) muon.set_eps(1e-7);
  if (!muon.has_ns_steps()) muon.set_ns_steps(5);
  if (!muon.adjust_lr_fn()) muon.set_adjust_lr_fn(v1::Optimizer::Muon::ORIGINAL);
  if (!muon.ns_coefficients().empty()) return;
  for (const double coefficient : {3.4445, -4.775, 2.0315}) muon.add_ns_coefficients(coefficient);
}

}  // namespace

void FillOptimizerDefaults(v1::Optimizer& optimizer) {
  if (optimizer.has_sgd() && !optimizer.sgd().has_lr()) optimizer.mutable_sgd()->set_lr(1e-3);
  if (optimizer.has_larc()) {
    v1::Optimizer::Larc& larc = *optimizer.mutable_larc();
    if (!larc.has_trust_coefficient()) larc.set_trust_coefficient(1e-3);
    if (!larc.has_eps()) larc.set_eps(1e-8);
  }
  if (optimizer.has_muon()) FillMuonDefaults(*optimizer.mutable_muon());
  if (!optimizer.has_adamw()) return;
  v1::Optimizer::AdamW& adamw = *optimizer.mutable_adamw();
  if (!adamw.has_lr()) adamw.set_lr(1e-3);
  if (!adamw.has_eps()) adamw.set_eps(1e-8);
  if (!adamw.has_weight_decay()) adamw.set_weight_decay(1e-2);
  if (adamw.betas().empty()) {
    adamw.add_betas(0.9);
    adamw.add_betas(0.999);
  }
}

absl::Status CheckOptimizer(const v1::Optimizer& optimizer) {
  Errors errors;
  if (optimizer.has_adamw()) {
    errors.Check(CheckAdamW(optimizer.adamw()));
  } else if (optimizer.has_sgd()) {
    errors.Check(CheckSgd(optimizer.sgd()));
  } else if (!optimizer.has_muon()) {
    errors.Add("optimizer is missing; give optimizer.adamw or optimizer.sgd");
  }
  if (optimizer.has_muon()) errors.Check(CheckMuon(optimizer));
  if (optimizer.has_clip_norm() && !(optimizer.clip_norm() > 0)) {
    errors.Add("optimizer.clip_norm is ", optimizer.clip_norm(),
               "; it must be above 0, or left out for no clipping");
  }
  if (optimizer.has_larc()) errors.Check(CheckLarc(optimizer));
  for (int i = 0; i < optimizer.groups_size(); ++i)
    errors.Check(CheckGroup(absl::StrCat("optimizer.groups[", i, "]"), optimizer.groups(i),
                            optimizer.has_muon()));
  return errors.status();
}

}  // namespace lockstep
