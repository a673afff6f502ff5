// The tree sum, which fixes the order of every sum across tiles. It is a binary tree over the tile
// index, in which each range is split at the largest power of two below its length. Any rank that
// holds the sums of two sibling subtrees may add them, and the result has the same bits.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

namespace lockstep {

// Tiles [begin, end).
struct TileRange {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool operator==(const TileRange&) const = default;
};

// Adds the terms of consecutive tiles as they arrive, with `left += right`. For a range that starts
// at tile 0 it holds at most ⌊log₂ tiles⌋ + 1 partial sums.
template <typename Term>
class TreeSum {
 public:
  struct Subtree {
    TileRange tiles;
    Term sum;
  };

  // `tiles` is the number of tiles in the whole tree, of which this object may see only a range.
  explicit TreeSum(int tiles) : tiles_(tiles) {}

  // Adds the sum over `tiles`, which must be a subtree that begins where the last one ended.
  void Add(TileRange tiles, Term sum) {
    stack_.push_back({tiles, std::move(sum)});
    while (stack_.size() > 1 && AreSiblings(stack_.end()[-2].tiles, stack_.back().tiles)) {
      Subtree& left = stack_.end()[-2];
      left.sum += stack_.back().sum;
      left.tiles.end = stack_.back().tiles.end;
      stack_.pop_back();
    }
  }

  void Add(int tile, Term term) { Add({tile, tile + 1}, std::move(term)); }

  const std::vector<Subtree>& subtrees() const { return stack_; }
  // Returns the sums of the largest complete subtrees, and leaves this object empty. Once all tiles
  // have been added, there is exactly one.
  std::vector<Subtree> Take() { return std::exchange(stack_, {}); }

 private:
  bool AreSiblings(TileRange left, TileRange right) const {
    const int size = left.size();
    return std::has_single_bit(static_cast<unsigned>(size)) && left.begin % (2 * size) == 0 &&
           right.end == std::min(left.begin + 2 * size, tiles_);
  }

  int tiles_;
  std::vector<Subtree> stack_;
};

// The subtrees that a TreeSum holds once it has added `range`.
inline std::vector<TileRange> SubtreesOf(TileRange range, int tiles) {
  TreeSum<int> sum(tiles);
  for (int tile = range.begin; tile < range.end; ++tile) sum.Add(tile, 0);
  std::vector<TileRange> ranges;
  for (const auto& subtree : sum.subtrees()) ranges.push_back(subtree.tiles);
  return ranges;
}

}  // namespace lockstep
