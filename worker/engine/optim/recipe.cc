#include "worker/engine/optim/recipe.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/models/globs.h"
#include "worker/engine/optim/muon.h"

namespace lockstep {

double WeightDecay(const v1::Optimizer& optimizer) {
  return optimizer.has_adamw() ? optimizer.adamw().weight_decay() : optimizer.sgd().weight_decay();
}

absl::StatusOr<std::vector<ParameterRule>> ApplyGroups(const v1::Optimizer& optimizer,
                                                       std::vector<State>& state,
                                                       const std::vector<bool>& is_hidden) {
  const auto rule_of = [&](size_t index, const v1::Optimizer::Group& group) {
    ParameterRule rule = {WeightDecay(optimizer), group.has_lr_scale() ? group.lr_scale() : 1,
                          group.frozen_steps()};
    if (optimizer.has_muon() && (group.has_muon() ? group.muon() : is_hidden.at(index))) {
      rule.weight_decay = optimizer.muon().weight_decay();
      // A step's learning rate is AdamW's.
      rule.lr_scale *= optimizer.muon().lr() / optimizer.adamw().lr();
      rule.update = MakeMuonRule(optimizer.muon(), state[index]);
    }
    if (group.has_weight_decay()) rule.weight_decay = group.weight_decay();
    return rule;
  };
  std::vector<ParameterRule> rules;
  for (size_t i = 0; i < state.size(); ++i) rules.push_back(rule_of(i, {}));
  std::vector<bool> taken(state.size());
  for (int number = 0; number < optimizer.groups_size(); ++number) {
    const v1::Optimizer::Group& group = optimizer.groups(number);
    const std::string field = absl::StrCat("optimizer.groups[", number, "]");
    const std::vector<bool> taken_before = taken;
    for (const std::string& glob : group.match()) {
      bool matches_any = false;
      for (size_t i = 0; i < state.size(); ++i) {
        if (state[i].role != State::kParameter || !Matches(glob, state[i])) continue;
        matches_any = true;
        if (taken[i]) continue;
        taken[i] = true;
        if (group.muon() && !HasMatrices(state[i]))
          return BadInput(field, " gives ", state[i].name, " to Muon, which updates only matrices");
        rules[i] = rule_of(i, group);
        if (group.has_frozen()) state[i].requires_grad = !group.frozen();
      }
      if (!matches_any) {
        return BadInput(field, ".match: ", glob,
                        " matches no parameter; a glob covers a whole name, such as ",
                        state[0].name);
      }
    }
    if (taken == taken_before) {
      return BadInput(field,
                      " has no effect, as earlier groups take all that it matches; move it up");
    }
  }
  const auto trains = [](const State& entry) {
    return entry.role == State::kParameter && entry.requires_grad;
  };
  if (std::ranges::none_of(state, trains))
    return BadInput("the model has no parameter that is not frozen");
  bool has_muon_matrix = false;
  for (size_t i = 0; i < state.size(); ++i)
    has_muon_matrix = has_muon_matrix || (trains(state[i]) && rules[i].update != nullptr);
  if (optimizer.has_muon() && !has_muon_matrix)
    return BadInput("optimizer.muon has no effect, as no hidden matrix trains; remove it");
  return rules;
}

}  // namespace lockstep
