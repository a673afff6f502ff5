#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/schedule/tree_sum.h"

namespace lockstep {

// The reduce-scatter that adds in the tree's order. Each member has added up a vector over its own
// consecutive tiles, and gets one piece of that vector from all of them.
//
// Where the group spans hosts, a first hop within each host adds up that host's tiles, and a second
// takes those sums to the pieces' owners. Both only add sibling subtrees, so no bit changes.
class OrderedScatter {
 public:
  struct Layout {
    int tiles = 1;
    // Each member's, in rising order. Those at the end may be empty.
    std::vector<TileRange> held;
    // Of the vector, whose pieces differ by at most one element, the larger first.
    int64_t elements = 0;
    at::TensorOptions options;
    // The piece that each member gets; empty if member i gets piece i.
    std::vector<int> pieces = {};
  };

  // Gives elements [begin, begin + length) of this member's sum over one of SubtreesOf its tiles.
  // The scatter may write to them.
  using Source = std::function<at::Tensor(size_t subtree, int64_t begin, int64_t length)>;

  // Whether a scatter in the group takes two hops.
  static bool Relays(const Communicator& group);

  // Starts the first hop. It and the methods below are collective.
  OrderedScatter(Communicator& group, Layout layout, const Source& source);

  // Starts the second hop, if one is due.
  void Relay();
  // Relays, waits, and adds the terms of this member's piece.
  void AddTo(TreeSum<at::Tensor>& sum);

 private:
  // Elements [begin, begin + length).
  struct Extent {
    int64_t begin = 0;
    int64_t length = 0;
  };
  // The pieces that `from` sends to `to` in a hop.
  using Route = std::function<TileRange(int from, int to)>;

  Extent ExtentOf(TileRange pieces) const;
  TileRange PieceOf(int member) const;
  // The pieces that a member adds up for its host.
  TileRange SlabOf(int member) const;
  void Hop(const std::vector<TileRange>& held, const Route& route, const Source& source);
  void Await(TreeSum<at::Tensor>& sum);

  Communicator* group_;
  Layout layout_;
  // For each member, the consecutive members on its host. Empty once no second hop is due.
  std::vector<TileRange> neighbours_;
  std::vector<TreeSum<at::Tensor>::Subtree> arrivals_;
  std::vector<Transfer> transfers_;
};

}  // namespace lockstep
