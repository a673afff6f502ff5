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

// Takes the operator trace of one step on one rank: a fingerprint of each operator's result, and of
// each gradient that the operator's backward gives. Tracing changes no bit of the step.
//
// Nodes that compute one operator for different slices count as one *stage* of the operator trace,
// so all ranks have the same stages. These are unrelated to pipeline stages.
class Tracer {
 public:
  // `part` must outlive the tracer, and the tracer must outlive the step. With `takes_sums` it also
  // records sums of the values, from which a verdict estimates the size of a difference.
  Tracer(const Part& part, bool takes_sums);

  // Runs and measures node `index` of the part. `is_rerun` marks a forward that is being
  // recomputed.
  void Run(int index, std::span<TileValues> tiles, bool is_rerun);
  // Gives the number by which a micro-batch's loss must be divided to get its own mean.
  void SetTargets(int64_t first_row, double count) { targets_[first_row] = count; }

  // Writes the measurements into `trace`. Only one rank needs to send the list of stages.
  void Describe(v1::Trace& trace, bool with_stages) const;

  // Returns a fingerprint for each stage in the forward, the recomputation and the backward, in the
  // order in which they run. So the first that differs is nearest to the cause.
  std::vector<int64_t> Fingerprints() const;
  // The operator and the pass at a position of Fingerprints.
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
  // The values that stand for a value of the whole model, and so compare across cuts.
  std::set<ValueId> logical_;
  std::set<ValueId> parameters_;
  // The stacks of experts and their copies, which are left out: a rank has only some experts, and
  // their gradients cover other ranks' micro-batches.
  std::set<ValueId> stacks_;
  std::map<Key, Totals> totals_;
  std::map<int64_t, double> losses_;
  std::map<int64_t, double> targets_;
};

}  // namespace lockstep
