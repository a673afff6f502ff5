#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "lockstep/v1/report.pb.h"
#include "worker/engine/partition/partition.h"

namespace lockstep {

// Measures what each operator of a rank gives in one step, forward and backward. It only reads, so
// the step's bits are those of one that is not traced.
class Tracer {
 public:
  // `part` must outlive the tracer, and the tracer the step. Without `takes_sums` it only takes
  // fingerprints.
  Tracer(const Part& part, bool takes_sums);

  // Runs the part's node `index` for these tiles.
  void Run(int index, std::span<TileValues> tiles, bool is_rerun);
  // What the tile's loss, which was traced, must be divided by to give its own mean.
  void SetTargets(int64_t first_row, double count) { targets_[first_row] = count; }

  void Describe(v1::Trace& trace, bool with_stages) const;

  // One for each stage in the order of a step, forward and then backward. A wrong value can change
  // only later ones. The length is the same on all ranks.
  std::vector<int64_t> Fingerprints() const;
  v1::Difference::Operator OperatorAt(size_t position) const;

 private:
  using Pass = v1::Difference::Operator::Pass;

  struct Key {
    int stage;
    Pass pass;
    int64_t first_row;
    PerAxis<int> slices;
    bool is_logical;

    auto operator<=>(const Key&) const = default;
  };

  struct Totals {
    uint64_t fingerprint = 0;
    int64_t elements = 0;
    double sum = 0;
    double squares = 0;
  };

  PerAxis<int> SlicesOf(ValueId value) const;
  void Record(const Key& key, const at::Tensor& value);

  const Part& part_;
  const bool takes_sums_;
  std::vector<v1::Trace::Stage> stages_;
  std::vector<int> stage_of_;  // By node.
  std::set<ValueId> logical_;
  std::set<ValueId> parameters_;
  std::map<Key, Totals> totals_;
  std::map<int64_t, double> losses_;
  std::map<int64_t, double> targets_;
};

}  // namespace lockstep
