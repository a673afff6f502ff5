#include "worker/engine/schedule/pipeline.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

// The times at which messages were sent and taken.
struct Link {
  std::vector<double> sent;
  std::vector<double> taken;
};

struct Runner {
  size_t next = 0;
  double clock = 0;
  double busy = 0;
};

// Link i of each direction lies before stage i. Returns false if the action must wait.
bool Play(const Action& action, size_t stage, std::span<const double> costs, Runner& runner,
          std::vector<std::array<Link, 2>>& links) {
  const bool is_backward =
      action.kind == Action::kReceiveGradients || action.kind == Action::kSendGradients;
  const bool faces_later =
      action.kind == Action::kSendValues || action.kind == Action::kReceiveGradients;
  Link& link = links[stage + (faces_later ? 1 : 0)][is_backward ? 1 : 0];
  if (action.kind == Action::kForward || action.kind == Action::kBackward) {
    const double cost =
        costs[action.unit] * action.rounds * (action.kind == Action::kForward ? 1 : 2);
    runner.clock += cost;
    runner.busy += cost;
  } else if (action.kind == Action::kSendValues || action.kind == Action::kSendGradients) {
    if (link.taken.size() < link.sent.size()) return false;
    if (!link.taken.empty()) runner.clock = std::max(runner.clock, link.taken.back());
    link.sent.push_back(runner.clock);
  } else if (action.kind == Action::kReceiveValues || action.kind == Action::kReceiveGradients) {
    if (link.taken.size() == link.sent.size()) return false;
    link.taken.push_back(runner.clock = std::max(runner.clock, link.sent.back()));
  }
  return true;
}

}  // namespace

std::optional<std::vector<int>> BalanceStages(std::span<const double> costs,
                                              const std::vector<bool>& open, int stages) {
  constexpr double kImpossible = std::numeric_limits<double>::infinity();
  const int units = static_cast<int>(costs.size());
  if (stages > units) return std::nullopt;
  std::vector<double> before(units + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);
  // best[s][u] is the cost of the worst of s stages over the first u units, and where the last
  // begins.
  std::vector best(stages + 1, std::vector(units + 1, std::pair(kImpossible, 0)));
  best[0][0].first = 0;
  for (int stage = 1; stage <= stages; ++stage) {
    for (int end = 1; end <= units; ++end) {
      for (int begin = 0; begin < end; ++begin) {
        if (begin > 0 && !open[begin]) continue;
        const double worst = std::max(best[stage - 1][begin].first, before[end] - before[begin]);
        if (worst <= best[stage][end].first) best[stage][end] = {worst, begin};
      }
    }
  }
  if (best[stages][units].first == kImpossible) return std::nullopt;
  std::vector<int> borders(stages + 1, units);
  for (int stage = stages; stage > 0; --stage)
    borders[stage - 1] = best[stage][borders[stage]].second;
  return borders;
}

std::optional<double> IdleShare(std::span<const std::vector<Action>> stages,
                                std::span<const double> costs) {
  std::vector<Runner> runners(stages.size());
  std::vector<std::array<Link, 2>> links(stages.size() + 1);
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (size_t stage = 0; stage < stages.size(); ++stage) {
      Runner& runner = runners[stage];
      for (; runner.next < stages[stage].size() &&
             Play(stages[stage][runner.next], stage, costs, runner, links);
           ++runner.next) {
        has_moved = true;
      }
    }
  }
  double busy = 0;
  double end = 0;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    if (runners[stage].next < stages[stage].size()) return std::nullopt;
    busy += runners[stage].busy;
    end = std::max(end, runners[stage].clock);
  }
  return end == 0 ? 0 : 1 - busy / (end * static_cast<double>(stages.size()));
}

}  // namespace lockstep
