// What a rank does in a step, and in which order. It is a pure function, and needs no tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "worker/engine/schedule/buckets.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

struct Action {
  enum Kind : uint8_t {
    kGather,    // Starts to assemble a bucket's parameters.
    kFree,      // Drops the assembled parameters.
    kForward,   // Runs a unit on the round's tile, once its parameters are there.
    kBackward,  // The same, backwards.
    kScatter,   // Starts to send a unit's gradient of a bucket to its owners in the team.
    kRelay,     // Starts the hop between hosts of a scatter or, with no unit, of a combine.
    kFold,      // Adds what that brought to the team's partial sums.
    kCombine,   // Starts to send the partial sums of a bucket to their owners among the teams.
    kSpread,    // Adds what that brought, and starts to share the total with the replicas.
    // The tile's values from the stage before and to the next, and their gradients the other way.
    kReceiveValues,
    kSendValues,
    kReceiveGradients,
    kSendGradients,
  };

  Kind kind = kForward;
  int round = 0;
  int unit = -1;
  int bucket = -1;
  // A forward or a backward takes the tiles of this many rounds together.
  int rounds = 1;
  // Whether a send goes in one exchange with the next action, a receive from the same neighbour.
  bool joins_next = false;

  bool crosses() const { return kind >= kReceiveValues; }
  bool sends() const { return kind == kSendValues || kind == kSendGradients; }
  // Of an action that crosses: whether its neighbour is the next stage.
  bool faces_later() const { return kind == kSendValues || kind == kReceiveGradients; }
};

struct Pace {
  // Whether gathers run one unit ahead of the compute.
  bool prefetches = true;
  // Whether operators join the data tiles, so that a rank's tiles must all advance together.
  bool couples_tiles = false;
  // Whether scatters, and combines, take two hops.
  bool relays_in_teams = false;
  bool relays_across_teams = false;
};

enum class Pass : uint8_t { kForwardOnly, kForwardAndBackward };

// A rank's place in the pipeline. With no pipeline there is one stage.
class Stage {
 public:
  // `borders` are the first unit of each stage, and then the number of units.
  Stage(std::vector<int> borders, int index) : borders_(std::move(borders)), index_(index) {}

  int index() const { return index_; }
  int count() const { return static_cast<int>(borders_.size()) - 1; }
  int begin() const { return borders_[index_]; }
  int end() const { return borders_[index_ + 1]; }
  bool is_first() const { return index_ == 0; }
  bool is_last() const { return index_ + 1 == count(); }
  bool Has(int unit) const { return unit >= begin() && unit < end(); }
  int StageOf(int unit) const {
    return static_cast<int>(std::ranges::upper_bound(borders_, unit) - borders_.begin()) - 1;
  }
  // The stages that hold a bucket: those that read it, or else the first.
  std::vector<int> HoldersOf(const Bucket& bucket) const;

 private:
  std::vector<int> borders_;
  int index_;
};

// `rank` is within the deal. Every member of a team gets the same list, and skips the compute of a
// round in which it has no tile. Sums run one unit behind the compute. Unless tiles are coupled, a
// stage runs a forward for each later stage, and from then on a forward and a backward in turn, so
// it never holds more tiles than there are stages. Neighbours list their exchanges in one order,
// and each blocks both of them.
std::vector<Action> Schedule(std::span<const Bucket> buckets, const Stage& stage, const Deal& deal,
                             int rank, Pass pass, Pace pace = {});

}  // namespace lockstep
