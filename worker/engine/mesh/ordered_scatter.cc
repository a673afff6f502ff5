#include "worker/engine/mesh/ordered_scatter.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "worker/engine/schedule/deal.h"

namespace lockstep {
namespace {

// For each member, the consecutive members on its host; empty if two hops would save nothing.
std::vector<TileRange> NeighboursIn(const Communicator& group) {
  const std::vector<int>& hosts = group.hosts();
  std::vector<TileRange> neighbours;
  for (int begin = 0, end = 0; begin < std::ssize(hosts); begin = end) {
    while (end < std::ssize(hosts) && hosts[end] == hosts[begin]) ++end;
    neighbours.resize(end, {begin, end});
  }
  const auto is_one_of_several = [&](TileRange host) {
    return host.size() > 1 && host.size() < group.size();
  };
  if (std::ranges::none_of(neighbours, is_one_of_several)) neighbours.clear();
  return neighbours;
}

bool Contains(TileRange outer, TileRange inner) {
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

}  // namespace

bool OrderedScatter::HasTwoHops(const Communicator& group) { return !NeighboursIn(group).empty(); }

OrderedScatter::OrderedScatter(Communicator& group, Layout layout, const Subtrees& own)
    : OrderedScatter(group, std::move(layout), [&](size_t subtree, int64_t begin, int64_t length) {
        return own[subtree].sum.view(-1).narrow(0, begin, length);
      }) {}

OrderedScatter::OrderedScatter(Communicator& group, Layout layout, const Source& source)
    : group_(&group), layout_(std::move(layout)), neighbours_(NeighboursIn(group)) {
  const Route route = [this](int from, int to) {
    if (neighbours_.empty()) return PieceOf(to);
    return neighbours_[from] == neighbours_[to] ? HostPiecesOf(to) : TileRange();
  };
  Hop(layout_.held, route, source);
}

OrderedScatter::Extent OrderedScatter::ExtentOf(TileRange pieces) const {
  const int64_t begin = PartStart(layout_.elements, group_->size(), pieces.begin);
  return {begin, PartStart(layout_.elements, group_->size(), pieces.end) - begin};
}

TileRange OrderedScatter::PieceOf(int member) const {
  const int piece = layout_.pieces.empty() ? member : layout_.pieces[member];
  return {piece, piece + 1};
}

TileRange OrderedScatter::HostPiecesOf(int member) const {
  const TileRange host = neighbours_[member];
  return PartOf(group_->size(), host.size(), member - host.begin);
}

void OrderedScatter::Hop(const std::vector<TileRange>& held, const Route& route,
                         const Source& source) {
  const int own = group_->rank();
  std::vector<std::vector<TileRange>> subtrees;
  size_t most = 0;
  for (const TileRange tiles : held)
    most = std::max(most, subtrees.emplace_back(SubtreesOf(tiles, layout_.tiles)).size());
  for (size_t k = 0; k < most; ++k) {
    std::vector<at::Tensor> receive(held.size());
    std::vector<at::Tensor> send(held.size());
    for (int member = 0; member < group_->size(); ++member) {
      if (const TileRange pieces = route(own, member);
          pieces.size() > 0 && k < subtrees[own].size())
        send[member] = source(k, ExtentOf(pieces).begin, ExtentOf(pieces).length);
      const TileRange pieces = route(member, own);
      if (pieces.size() == 0 || k >= subtrees[member].size()) continue;
      receive[member] =
          member == own ? send[own] : at::empty({ExtentOf(pieces).length}, layout_.options);
      arrivals_.push_back({subtrees[member][k], receive[member]});
    }
    transfers_.push_back(group_->AllToAll(receive, send));
  }
}

void OrderedScatter::Await(TreeSum<at::Tensor>& sum) {
  for (Transfer& transfer : std::exchange(transfers_, {})) transfer.Wait();
  std::ranges::sort(arrivals_, {}, [](const auto& term) { return term.tiles.begin; });
  for (auto& term : std::exchange(arrivals_, {})) sum.Add(term.tiles, std::move(term.sum));
}

void OrderedScatter::StartSecondHop() {
  if (neighbours_.empty()) return;
  TreeSum<at::Tensor> host(layout_.tiles);
  Await(host);
  std::vector<TileRange> held;
  for (const TileRange members : neighbours_) {
    TileRange& tiles = held.emplace_back(layout_.held[members.begin]);
    for (int member = members.begin; member < members.end; ++member)
      tiles.end = std::max(tiles.end, layout_.held[member].end);
  }
  const int own = group_->rank();
  const Route route = [this](int from, int to) {
    return Contains(HostPiecesOf(from), PieceOf(to)) ? PieceOf(to) : TileRange();
  };
  const Source source = [&](size_t subtree, int64_t begin, int64_t length) {
    const at::Tensor piece =
        host.subtrees()[subtree].sum.narrow(0, begin - ExtentOf(HostPiecesOf(own)).begin, length);
    // The piece that stays here may live until the step ends, and a view would keep all of the
    // host's pieces.
    return begin == ExtentOf(PieceOf(own)).begin ? piece.clone() : piece;
  };
  Hop(held, route, source);
  neighbours_.clear();
}

void OrderedScatter::AddTo(TreeSum<at::Tensor>& sum) {
  StartSecondHop();
  Await(sum);
}

at::Tensor OrderedScatter::Total() {
  TreeSum<at::Tensor> sum(layout_.tiles);
  AddTo(sum);
  return sum.Take()[0].sum;
}

}  // namespace lockstep
