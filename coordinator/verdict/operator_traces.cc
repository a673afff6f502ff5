#include "coordinator/verdict/operator_traces.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "coordinator/verdict/differences.h"

namespace lockstep {
namespace {

using Operator = v1::Difference::Operator;
using Entry = v1::Trace::Entry;

// The pass, the operator's index in the model, and the stage within the operator. The last two are
// negated in backward, so that positions sort in the order in which a step reaches them.
using StepPosition = std::tuple<int, int, int>;
// The micro-batch's first row, the slice, the slab, and `Trace.Entry.is_logical`.
using TracedTile = std::tuple<int64_t, int, int, bool>;

struct TracedValue {
  const v1::Trace::Stage* stage;
  Entry entry;
  int rank;
};

// A tile appears more than once if several ranks hold copies of it.
using TraceTable = std::map<StepPosition, std::multimap<TracedTile, TracedValue>>;

TraceTable Tabulate(OperatorTraces traces, ExpectedMatch match) {
  TraceTable table;
  const auto first = std::ranges::find(traces, 0, &v1::Trace::rank);
  if (first == traces.end()) return table;
  for (const v1::Trace& trace : traces) {
    for (const Entry& entry : trace.entries()) {
      if (entry.stage() < 0 || entry.stage() >= first->stages_size()) continue;
      if (match == ExpectedMatch::kWholeTensors && !entry.is_logical()) continue;
      const v1::Trace::Stage& stage = first->stages(entry.stage());
      const int sign = entry.pass() == Operator::BACKWARD ? -1 : 1;
      const int order = match == ExpectedMatch::kWholeTensors ? 0 : stage.order();
      table[{entry.pass(), sign * stage.site(), sign * order}].emplace(
          TracedTile{entry.first_row(), entry.slice(), entry.slab(), entry.is_logical()},
          TracedValue{&stage, entry, trace.rank()});
    }
  }
  return table;
}

// Adds up the tiles' statistics, counting each tile once. The result describes the whole tensor,
// and does not depend on the cut.
Entry SumOfTiles(const std::multimap<TracedTile, TracedValue>& tiles) {
  Entry whole;
  for (auto next = tiles.begin(); next != tiles.end(); next = tiles.upper_bound(next->first)) {
    const Entry& entry = next->second.entry;
    whole.set_elements(whole.elements() + entry.elements());
    whole.set_sum(whole.sum() + entry.sum());
    whole.set_squares(whole.squares() + entry.squares());
  }
  return whole;
}

// Returns the largest root mean square of any tensor in each pass.
std::map<int, double> LargestRmsByPass(const TraceTable& table) {
  std::map<int, double> largest;
  for (const auto& [position, tiles] : table) {
    const Entry whole = SumOfTiles(tiles);
    double& value = largest[std::get<0>(position)];
    if (whole.elements() > 0)
      value = std::max(value, std::sqrt(whole.squares() / whole.elements()));
  }
  return largest;
}

bool AreApart(const Entry& ours, const Entry& theirs, double magnitude) {
  const double root = std::sqrt(static_cast<double>(ours.elements()));
  const double tolerance = kTwinTolerance * (std::sqrt(ours.squares()) + 1e-3 * magnitude * root);
  return std::abs(std::sqrt(theirs.squares()) - std::sqrt(ours.squares())) > tolerance ||
         std::abs(theirs.sum() - ours.sum()) > tolerance * root;
}

}  // namespace

std::optional<DifferingOperator> FirstDifferingOperator(OperatorTraces reference,
                                                        OperatorTraces candidate,
                                                        ExpectedMatch match, bool only_forward) {
  const TraceTable ours = Tabulate(reference, match);
  std::map<int, double> magnitudes = LargestRmsByPass(ours);
  for (const auto& [position, tiles] : Tabulate(candidate, match)) {
    const auto [pass, site, order] = position;
    if (only_forward && pass != Operator::FORWARD) break;
    const int own_pass = pass == Operator::RECOMPUTE ? Operator::FORWARD : pass;
    const auto wanted = ours.find({own_pass, site, order});
    if (wanted == ours.end()) continue;
    DifferingOperator differing = {tiles.begin()->second.stage->operator_(), {}};
    differing.op.set_pass(static_cast<Operator::Pass>(pass));
    if (match == ExpectedMatch::kWholeTensors) {
      // If the element counts differ, each tile holds a copy or a partial sum of the value, and the
      // totals cannot be compared.
      const Entry one = SumOfTiles(wanted->second);
      const Entry other = SumOfTiles(tiles);
      if (one.elements() == other.elements() && AreApart(one, other, magnitudes[own_pass]))
        return differing;
      continue;
    }
    for (const auto& [tile, seen] : tiles) {
      const auto found = wanted->second.find(tile);
      if (found == wanted->second.end()) continue;
      const Entry& entry = found->second.entry;
      if (match == ExpectedMatch::kBits ? entry.fingerprint() != seen.entry.fingerprint()
                                        : AreApart(entry, seen.entry, magnitudes[own_pass]))
        differing.ranks.insert(seen.rank);
    }
    if (!differing.ranks.empty()) return differing;
  }
  return std::nullopt;
}

std::vector<v1::Checkpoint::Piece> PiecesOf(OperatorTraces candidate) {
  std::vector<v1::Checkpoint::Piece> pieces;
  for (const v1::Trace& trace : candidate) {
    for (const v1::Trace::Part& part : trace.parts()) pieces.push_back(part.piece());
  }
  return pieces;
}

ShardComparison CompareShards(OperatorTraces reference, OperatorTraces candidate,
                              double tolerance) {
  const auto pieces = std::ssize(PiecesOf(candidate));
  ShardComparison shards;
  int index = 0;
  for (const v1::Trace& trace : candidate) {
    shards.holders += trace.parts().empty() ? 0 : 1;
    for (v1::Trace::Part rest : trace.parts()) {
      auto& sums = *rest.mutable_sketch()->mutable_sums();
      for (const v1::Trace& other : reference) {
        if (other.parts_size() != pieces) continue;
        const v1::Trace::Part& part = other.parts(index);
        rest.set_fingerprint(rest.fingerprint() - part.fingerprint());
        for (int i = 0; i < std::min(sums.size(), part.sketch().sums_size()); ++i)
          sums[i] -= part.sketch().sums(i);
      }
      double squares = 0;
      for (const double sum : sums) squares += sum * sum;
      if (tolerance == 0 ? rest.fingerprint() != 0 : !(std::sqrt(squares) <= tolerance))
        shards.differing.insert(trace.rank());
      ++index;
    }
  }
  return shards;
}

std::optional<double> MeanOfMeans(OperatorTraces traces) {
  std::map<int64_t, double> losses;
  for (const v1::Trace& trace : traces)
    losses.insert(trace.tile_losses().begin(), trace.tile_losses().end());
  if (losses.size() < 2) return std::nullopt;
  double sum = 0;
  for (const auto& [row, loss] : losses) sum += loss;
  return sum / static_cast<double>(losses.size());
}

}  // namespace lockstep
