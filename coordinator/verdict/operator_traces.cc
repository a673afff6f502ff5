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

// Sorts in the order of a step: the pass, and then the site and the stage, backwards in backward.
using Moment = std::tuple<int, int, int>;
// The tile's first row, the slice, the slab, and whether the value is logical.
using Tile = std::tuple<int64_t, int, int, bool>;

struct Seen {
  const v1::Trace::Stage* stage;
  Entry entry;
  int rank;
};

// Several ranks hold copies of a value that is not cut.
using Table = std::map<Moment, std::multimap<Tile, Seen>>;

Table Tabulate(Traces traces, Likeness likeness) {
  Table table;
  const auto first = std::ranges::find(traces, 0, &v1::Trace::rank);
  if (first == traces.end()) return table;
  for (const v1::Trace& trace : traces) {
    for (const Entry& entry : trace.entries()) {
      if (entry.stage() < 0 || entry.stage() >= first->stages_size()) continue;
      if (likeness == Likeness::kWhole && !entry.is_logical()) continue;
      const v1::Trace::Stage& stage = first->stages(entry.stage());
      const int sign = entry.pass() == Operator::BACKWARD ? -1 : 1;
      const int order = likeness == Likeness::kWhole ? 0 : stage.order();
      table[{entry.pass(), sign * stage.site(), sign * order}].emplace(
          Tile{entry.first_row(), entry.slice(), entry.slab(), entry.is_logical()},
          Seen{&stage, entry, trace.rank()});
    }
  }
  return table;
}

// Sums do not depend on the layout, so those of all tiles make those of the whole tensor.
Entry Whole(const std::multimap<Tile, Seen>& tiles) {
  Entry whole;
  for (auto next = tiles.begin(); next != tiles.end(); next = tiles.upper_bound(next->first)) {
    const Entry& entry = next->second.entry;
    whole.set_elements(whole.elements() + entry.elements());
    whole.set_sum(whole.sum() + entry.sum());
    whole.set_squares(whole.squares() + entry.squares());
  }
  return whole;
}

// The largest root mean square in each pass.
std::map<int, double> Magnitudes(const Table& table) {
  std::map<int, double> largest;
  for (const auto& [moment, tiles] : table) {
    const Entry whole = Whole(tiles);
    double& value = largest[std::get<0>(moment)];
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

std::optional<Culprit> FirstOperator(Traces reference, Traces candidate, Likeness likeness,
                                     bool only_forward) {
  const Table ours = Tabulate(reference, likeness);
  std::map<int, double> magnitudes = Magnitudes(ours);
  for (const auto& [moment, tiles] : Tabulate(candidate, likeness)) {
    const auto [pass, site, order] = moment;
    if (only_forward && pass != Operator::FORWARD) break;
    const int own_pass = pass == Operator::RECOMPUTE ? Operator::FORWARD : pass;
    const auto wanted = ours.find({own_pass, site, order});
    if (wanted == ours.end()) continue;
    Culprit culprit = {tiles.begin()->second.stage->operator_(), {}};
    culprit.op.set_pass(static_cast<Operator::Pass>(pass));
    if (likeness == Likeness::kWhole) {
      // The counts differ for what each tile has a copy or a term of, and not a part.
      const Entry one = Whole(wanted->second);
      const Entry other = Whole(tiles);
      if (one.elements() == other.elements() && AreApart(one, other, magnitudes[own_pass]))
        return culprit;
      continue;
    }
    for (const auto& [tile, seen] : tiles) {
      const auto found = wanted->second.find(tile);
      if (found == wanted->second.end()) continue;
      const Entry& entry = found->second.entry;
      if (likeness == Likeness::kBits ? entry.fingerprint() != seen.entry.fingerprint()
                                      : AreApart(entry, seen.entry, magnitudes[own_pass]))
        culprit.ranks.insert(seen.rank);
    }
    if (!culprit.ranks.empty()) return culprit;
  }
  return std::nullopt;
}

std::vector<v1::Checkpoint::Piece> PiecesOf(Traces candidate) {
  std::vector<v1::Checkpoint::Piece> pieces;
  for (const v1::Trace& trace : candidate) {
    for (const v1::Trace::Part& part : trace.parts()) pieces.push_back(part.piece());
  }
  return pieces;
}

Shards CompareShards(Traces reference, Traces candidate, double tolerance) {
  const auto pieces = std::ssize(PiecesOf(candidate));
  Shards shards;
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

std::optional<double> MeanOfMeans(Traces traces) {
  std::map<int64_t, double> losses;
  for (const v1::Trace& trace : traces)
    losses.insert(trace.tile_losses().begin(), trace.tile_losses().end());
  if (losses.size() < 2) return std::nullopt;
  double sum = 0;
  for (const auto& [row, loss] : losses) sum += loss;
  return sum / static_cast<double>(losses.size());
}

}  // namespace lockstep
