// A tile of attention's scores: a block of keys by a block of queries. It has a row for each key,
// so that a vector holds several queries and no sum runs across one.
#pragma once

#include <algorithm>
#include <limits>

#include "common/elementary.h"
#include "worker/engine/kernels/cpu_loops.h"
#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/loops/attention.h"
#include "worker/engine/portable/loops/panels.h"

namespace lockstep {

inline constexpr int64_t kTileQueries = 64;
inline constexpr int64_t kTileKeys = 96;
inline constexpr int64_t kTileSize = kTileKeys * kTileQueries;
// A cell is this many keys by as many queries. Cells that are wholly masked by causality or by the
// window are skipped.
inline constexpr int64_t kCell = 16;

struct TokenSpan {
  int64_t size() const { return end - begin; }
  bool operator==(const TokenSpan&) const = default;

  int64_t begin;
  int64_t end;
};

// Tokens are counted from the start of the document.
template <typename Real>
struct ScoreTile {
  // The keys of the cells that `some` of the queries can see, within and beyond this tile.
  TokenSpan KeysSeenBy(TokenSpan some) const {
    if (!problem.is_causal) return {0, document.keys};
    const int64_t first = problem.window > 0 ? some.begin - problem.window + 1 : 0;
    return {std::max<int64_t>(first, 0) / kCell * kCell, std::min(some.end, document.keys)};
  }

  // Calls visit(keys, queries) for rectangles that cover the cells to compute. Each has all such
  // keys of its queries, which are padded to whole cells.
  template <typename Visit>
  void ByQueries(Visit visit) const {
    Merge(queries, visit, [&](TokenSpan cell) { return OwnKeysSeenBy(cell); }, true);
  }

  // Likewise, but each rectangle has all such queries of its keys, with no padding.
  template <typename Visit>
  void ByKeys(Visit visit) const {
    const auto queries_seeing = [&](TokenSpan cell) {
      TokenSpan found = {queries.end, queries.begin};
      for (int64_t first = queries.begin; first < queries.end; first += kCell) {
        const TokenSpan seen = OwnKeysSeenBy({first, first + kCell});
        if (seen.begin <= cell.begin && cell.begin < seen.end)
          found = {std::min(found.begin, first), std::min(first + kCell, queries.end)};
      }
      return found;
    };
    Merge(keys, visit, queries_seeing, false);
  }

  // The offset of a key's score for a query, in an array of kTileSize.
  int64_t At(int64_t key, int64_t query) const {
    return (key - keys.begin) * kTileQueries + query - queries.begin;
  }

  // Writes the dot products of the document's `rows`, which are its keys or values, with the
  // `columns` of the queries.
  void MultiplyInto(Real* tile, const Real* rows, const Real* columns, int64_t size) const {
    ByQueries([&](TokenSpan k, TokenSpan q) {
      MultiplyPanels<Real>({k.size(), q.size() / kPanel<Real>, size,
                            Bands<Real>::RowMajor(rows + k.begin * size, size),
                            Panels<Real>::RowMajor(columns + q.begin - queries.begin, kTileQueries),
                            tile + At(k.begin, q.begin), kTileQueries});
    });
  }

  // Adds to each query's column of `sums` the document's transposed `rows`, weighted by the tile.
  void AddOverKeys(const Real* tile, Bands<Real> rows, int64_t size, Real* sums) const {
    ByQueries([&](TokenSpan k, TokenSpan q) {
      MultiplyPanels<Real>({size, q.size() / kPanel<Real>, k.size(), rows.FromDepth(k.begin),
                            Panels<Real>::RowMajor(tile + At(k.begin, q.begin), kTileQueries),
                            sums + q.begin - queries.begin, kTileQueries, Chain::kContinues});
    });
  }

  // Adds to each key's row of `sums` the queries' `rows`, weighted by the tile. Both have rows of
  // `size`, which is a multiple of a panel.
  void AddOverQueries(const Real* tile, const Real* rows, int64_t size, Real* sums) const {
    ByKeys([&](TokenSpan k, TokenSpan q) {
      MultiplyPanels<Real>({k.size(), size / kPanel<Real>, q.size(),
                            Bands<Real>::RowMajor(tile + At(k.begin, q.begin), kTileQueries),
                            Panels<Real>::RowMajor(rows + (q.begin - queries.begin) * size, size),
                            sums + k.begin * size, size, Chain::kContinues});
    });
  }

  // Calls body(at, column, distance) for each score of the cells to compute, with the keys of a
  // query in order. `column` counts the tile's queries, and `distance` is the query less the key.
  template <typename Body>
  void ForEach(Body body) const {
    ByQueries([&](TokenSpan k, TokenSpan q) {
      Vectorised([=, first_key = keys.begin, first_query = queries.begin] {
        for (int64_t cell = q.begin; cell < q.end; cell += kCell) {
          const int64_t column = cell - first_query;
          for (int64_t key = k.begin; key < k.end; ++key) {
            const int64_t at = (key - first_key) * kTileQueries + column;
            const auto distance = static_cast<int32_t>(cell - key);
#pragma omp simd
            for (int32_t lane = 0; lane < kCell; ++lane)
              body(at + lane, column + lane, distance + lane);
          }
        }
      });
    });
  }

  // Applies the soft cap to dot products, and writes its derivative to `slopes`.
  void Cap(Real* scores, Real* slopes) const {
    ForEach([=, cap = problem.softcap](int64_t at, int64_t, int32_t) {
      const auto share = static_cast<Real>(Tanh(scores[at] / cap));
      scores[at] = cap * share;
      slopes[at] = 1 - share * share;
    });
  }

  // Adds the mask to the scores. `spare` has room for a tile.
  void AddMask(Real* scores, Real* spare) const {
    const Real* mask = problem.mask.At(document.sample, head, document.first + queries.begin);
    Load(mask + document.first + keys.begin, problem.mask.token_stride, spare);
    ForEach([=](int64_t at, int64_t, int32_t) { scores[at] += spare[at]; });
  }

  // Calls `use` with a function that replaces a score by -∞ if causality or the window hides its
  // key. Most tiles of a long document have no such key, and get a function that does nothing.
  template <typename Use>
  void WithHider(Use use) const {
    constexpr int32_t kFar = std::numeric_limits<int32_t>::max();
    const int32_t least = problem.is_causal ? 0 : -kFar;
    const int32_t limit = problem.window > 0 ? static_cast<int32_t>(problem.window) : kFar;
    if (queries.begin - (keys.end - 1) >= least && queries.end - 1 - keys.begin < limit)
      return use([](Real score, int32_t) { return score; });
    use([=](Real score, int32_t distance) {
      return (distance >= least) & (distance < limit) ? score
                                                      : -std::numeric_limits<Real>::infinity();
    });
  }

  // Writes the dropout's factors. `spare` has room for a tile.
  void DrawFactors(Real* factors, Real* spare) const {
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      const int64_t row =
          *problem.dropout_indices.At(document.sample, head, document.first + query);
      CpuLoops().FillRandom(spare + (query - queries.begin) * kTileKeys, keys.size(),
                            row + document.first + keys.begin, problem.dropout_key,
                            problem.dropout_factors);
    }
    Load(spare, kTileKeys, factors);
  }

  const AttentionProblem<Real>& problem;
  const Document& document;
  int64_t head;
  TokenSpan queries;
  TokenSpan keys = {};

 private:
  TokenSpan OwnKeysSeenBy(TokenSpan cell) const {
    const TokenSpan seen = KeysSeenBy(cell);
    return {std::max(seen.begin, keys.begin), std::min(seen.end, keys.end)};
  }

  // Goes through the cells of `all`, and joins neighbours to which `partners_of` gives one range.
  template <typename Visit, typename Partners>
  static void Merge(TokenSpan all, Visit visit, Partners partners_of, bool are_queries) {
    for (TokenSpan run = {all.begin, all.begin}; run.end < all.end; run.begin = run.end) {
      const TokenSpan partners = partners_of({run.begin, run.begin + kCell});
      while (run.end < all.end && partners_of({run.end, run.end + kCell}) == partners)
        run.end += kCell;
      if (partners.size() <= 0) continue;
      are_queries ? visit(partners, run) : visit({run.begin, std::min(run.end, all.end)}, partners);
    }
  }

  // Fills a tile from a matrix that has a row for each query.
  void Load(const Real* rows, int64_t stride, Real* tile) const {
    if (queries.size() % kCell != 0) std::fill_n(tile, keys.size() * kTileQueries, 0);
    Transpose(rows, stride, queries.size(), keys.size(), tile, kTileQueries);
  }
};

}  // namespace lockstep
