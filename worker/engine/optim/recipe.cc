#include "worker/engine/optim/recipe.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/models/globs.h"

namespace lockstep {

double WeightDecay(const v1::Optimizer& optimizer) {
  return optimizer.has_adamw() ? optimizer.adamw().weight_decay() : optimizer.sgd().weight_decay();
}

absl::StatusOr<std::vector<ParameterRule>> ApplyGroups(const v1::Optimizer& optimizer,
                                                       std::vector<State>& state) {
  const double decay = WeightDecay(optimizer);
  std::vector<ParameterRule> rules(state.size(), {.weight_decay = decay});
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
        rules[i] = {group.has_weight_decay() ? group.weight_decay() : decay,
                    group.has_lr_scale() ? group.lr_scale() : 1, group.frozen_steps()};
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
  return rules;
}

}  // namespace lockstep
