#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/schedule/tree_sum.h"

namespace lockstep {

// A reduce-scatter that adds in the order of the tree sum; see schedule/tree_sum.h. The all-reduce
// of gradients and that of tensor parallelism both call it, and then all-gather its result.
//
// Each member starts with a vector that it has summed over its own consecutive tiles, and ends with
// one piece of the sum over all tiles. If the group spans hosts, the sum takes two hops: the first
// adds up each host's tiles within that host, and the second takes those sums to the pieces'
// owners. Both hops add only sibling subtrees, so the hosts change no bit.
class OrderedScatter {
 public:
  using Subtrees = std::vector<TreeSum<at::Tensor>::Subtree>;

  struct Layout {
    int tiles = 1;
    // The tiles of each member, in rising order. The last members may have none.
    std::vector<TileRange> held;
    // The vector's length. Its pieces differ by at most one element, and the larger come first.
    int64_t elements = 0;
    at::TensorOptions options;
    // The piece that each member gets. If this is empty, member i gets piece i.
    std::vector<int> pieces = {};
  };

  // Gives elements [begin, begin + length) of this member's sum over one subtree of its tiles,
  // where subtrees are numbered as by SubtreesOf. The reduce-scatter may overwrite them.
  using Source = std::function<at::Tensor(size_t subtree, int64_t begin, int64_t length)>;

  // Whether a reduce-scatter in the group takes two hops.
  static bool HasTwoHops(const Communicator& group);

  // Starts the first hop. The constructors and the methods below are collective.
  OrderedScatter(Communicator& group, Layout layout, const Source& source);
  // The same for a member that already holds its contiguous sums, as TreeSum::Take returns them.
  OrderedScatter(Communicator& group, Layout layout, const Subtrees& own);

  // Starts the second hop, if there is one and it has not started.
  void StartSecondHop();
  // Finishes the transfers, and adds all members' terms of this member's piece to `sum`.
  void AddTo(TreeSum<at::Tensor>& sum);
  // Finishes the transfers, and returns this member's piece. The members must hold all tiles.
  at::Tensor Total();

 private:
  // Elements [begin, begin + length).
  struct Extent {
    int64_t begin = 0;
    int64_t length = 0;
  };
  // Gives the pieces that member `from` sends to member `to` in a hop.
  using Route = std::function<TileRange(int from, int to)>;

  Extent ExtentOf(TileRange pieces) const;
  TileRange PieceOf(int member) const;
  // The pieces that a member adds up on behalf of its host in the first hop.
  TileRange HostPiecesOf(int member) const;
  void Hop(const std::vector<TileRange>& held, const Route& route, const Source& source);
  void Await(TreeSum<at::Tensor>& sum);

  Communicator* group_;
  Layout layout_;
  // For each member, the consecutive members on its host. It is empty if no second hop remains.
  std::vector<TileRange> neighbours_;
  Subtrees arrivals_;
  std::vector<Transfer> transfers_;
};

}  // namespace lockstep
