// Lists what a rank does in a step, in order. The list is a pure function of the job and the rank,
// so the executor can run it and `lockstep plan` can price it without any tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "worker/engine/schedule/buckets.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

// One entry of a schedule.
struct Action {
  enum Kind : uint8_t {
    // Starts the all-gather of a bucket's parameters.
    kAllGather,
    // Frees a bucket's all-gathered parameters.
    kFree,
    // Runs a unit on the round's micro-batch, once its parameters have arrived.
    kForward,
    // Runs the unit's backward for that micro-batch.
    kBackward,
    // Starts to reduce-scatter one unit's gradient of a bucket within the reduction group.
    kReduceScatter,
    // Starts the second hop of a reduce-scatter, which crosses between hosts. It continues a
    // kReduceScatter, or a kReduceAcrossGroups if the action has no unit.
    kSecondHop,
    // Waits for a kReduceScatter, and adds what has arrived to the group's partial tree sums.
    kAccumulate,
    // Starts to reduce-scatter a bucket's partial sums across all reduction groups.
    kReduceAcrossGroups,
    // Waits for a kReduceAcrossGroups, completes the tree sum, and starts to all-gather the total
    // among the replicas of the shard.
    kAllGatherTotal,
    // The pipeline transfers. A micro-batch's values come from the previous stage and go to the
    // next, and their gradients travel the other way.
    kReceiveValues,
    kSendValues,
    kReceiveGradients,
    kSendGradients,
  };

  Kind kind = kForward;
  // The round of the Deal, which selects the rank's micro-batch.
  int round = 0;
  // The unit and the bucket that the action concerns, or -1 where it concerns none.
  int unit = -1;
  int bucket = -1;
  // A forward or a backward runs the micro-batches of this many rounds together, as a tile group.
  int rounds = 1;
  // Whether this send forms one exchange with the next action, a receive from the same neighbour.
  bool joins_next = false;

  bool is_pipeline_transfer() const { return kind >= kReceiveValues; }
  bool sends() const { return kind == kSendValues || kind == kSendGradients; }
  // Whether the other end of a pipeline transfer is the next stage, and not the previous one.
  bool faces_next_stage() const { return kind == kSendValues || kind == kReceiveGradients; }
};

struct ScheduleOptions {
  // Whether all-gathers run one unit ahead of the compute.
  bool prefetches = true;
  // Whether an operator, such as synchronised batch norm, couples the micro-batches in this pass.
  // All of a rank's micro-batches must then advance together.
  bool couples_tiles = false;
  // Whether the reduce-scatters within a reduction group, and those across groups, take two hops:
  // first within each host and then between hosts.
  bool two_hops_within_groups = false;
  bool two_hops_across_groups = false;
};

enum class Pass : uint8_t { kForwardOnly, kForwardAndBackward };

// A rank's place in the pipeline. With no pipeline there is one stage.
class Stage {
 public:
  // `boundaries` holds the first unit of each stage, and then the number of units.
  Stage(std::vector<int> boundaries, int index)
      : boundaries_(std::move(boundaries)), index_(index) {}

  int index() const { return index_; }
  int count() const { return static_cast<int>(boundaries_.size()) - 1; }
  // This stage runs the units [begin, end).
  int begin() const { return boundaries_[index_]; }
  int end() const { return boundaries_[index_ + 1]; }
  bool is_first() const { return index_ == 0; }
  bool is_last() const { return index_ + 1 == count(); }
  bool Has(int unit) const { return unit >= begin() && unit < end(); }
  int StageOf(int unit) const {
    return static_cast<int>(std::ranges::upper_bound(boundaries_, unit) - boundaries_.begin()) - 1;
  }
  // The stages that keep a copy of a bucket: those with a unit that reads it, or the first stage if
  // no unit does.
  std::vector<int> HoldersOf(const Bucket& bucket) const;

 private:
  std::vector<int> boundaries_;
  int index_;
};

// Returns the actions of one step for `rank`, which counts among the ranks of `deal`.
//
// All members of a reduction group get the same list, and a member skips the compute of a round in
// which it has no micro-batch. Gradient sums run one unit behind the compute.
//
// Unless micro-batches are coupled, a pipeline follows 1F1B: a stage runs one forward for each
// later stage, and then a forward and a backward in turn. It therefore never holds more
// micro-batches than there are stages. An exchange blocks both of its stages, so neighbours list
// their exchanges in the same order.
std::vector<Action> Schedule(std::span<const Bucket> buckets, const Stage& stage, const Deal& deal,
                             int rank, Pass pass, ScheduleOptions schedule_options = {});

}  // namespace lockstep
