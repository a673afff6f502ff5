#include "worker/engine/portable/loops/attention.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "worker/engine/kernels/lanes.h"
#include "worker/engine/portable/loops/functions.h"
#include "worker/engine/portable/loops/score_tile.h"

namespace lockstep {
namespace {

template <typename Real>
using PerQuery = std::array<Real, kTileQueries>;

// Hands out consecutive parts of the scratch memory, each aligned as the whole is.
template <typename Real>
class Scratch {
 public:
  explicit Scratch(Real* data) : next_(data) {}
  Real* Take(int64_t size) { return std::exchange(next_, next_ + RoundUp(size, kCell)); }

 private:
  Real* next_;
};

// A block of queries, or of something that each query has a vector of, in both layouts.
template <typename Real>
struct QueryBlock {
  QueryBlock(int64_t vector_size, Scratch<Real>& scratch)
      : size(vector_size),
        padded(RoundUp(size, kPanel<Real>)),
        rows(scratch.Take(kTileQueries * padded)),
        columns(scratch.Take(kTileQueries * size)) {}

  // Copies `count` vectors times `factor`, and pads both layouts with zeros.
  void Read(const Real* from, int64_t stride, int64_t count, Real factor) const {
    Vectorised([=, *this] {
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < size; ++j) rows[i * padded + j] = from[i * stride + j] * factor;
        std::fill(rows + i * padded + size, rows + (i + 1) * padded, 0);
      }
    });
    if (count % kCell != 0) Clear();
    Transpose(rows, padded, count, size, columns, kTileQueries);
  }

  void Clear() const { std::fill_n(columns, kTileQueries * size, 0); }

  // Copies `count` of the columns out as vectors, each times its factor.
  void Write(const PerQuery<Real>& factors, int64_t count, Real* to, int64_t stride) const {
    Vectorised([=, *this] {
      for (int64_t j = 0; j < size; ++j) {
        Real* row = columns + j * kTileQueries;
        // Adding 0 turns -0 into 0, as a skipped cell would have.
        for (int64_t i = 0; i < kTileQueries; ++i) row[i] = row[i] * factors[i] + 0;
      }
    });
    Transpose(columns, kTileQueries, size, count, to, stride);
  }

  int64_t size;
  int64_t padded;
  Real* rows;
  Real* columns;
};

template <typename Element>
Element* Start(const HeadsView<Element>& view, const Document& document, int64_t head,
               int64_t token = 0) {
  return view.At(document.sample, head, document.first + token);
}

template <typename Real>
Bands<Real> PackTransposed(const HeadsView<const Real>& view, const Document& document,
                           int64_t head, int64_t size, Scratch<Real>& scratch) {
  return PackBands(Start(view, document, head), view.token_stride, size, document.keys,
                   scratch.Take(RoundUp(size, kBand) * document.keys));
}

// Copies one head's keys or values. Among those of the other heads, they would use only a few sets
// of the caches.
template <typename Real>
const Real* PackRows(const HeadsView<const Real>& view, const Document& document, int64_t head,
                     int64_t size, Scratch<Real>& scratch) {
  Real* rows = scratch.Take(document.keys * size);
  for (int64_t key = 0; key < document.keys; ++key)
    std::copy_n(Start(view, document, head, key), size, rows + key * size);
  return rows;
}

// Calls `visit` with each tile that the queries of `tile` can see, and with its number.
template <typename Real, typename Visit>
void ForEachTile(ScoreTile<Real> tile, Visit visit) {
  const TokenSpan seen = tile.KeysSeenBy(tile.queries);
  for (int64_t first = seen.begin; first < seen.end; first += kTileKeys) {
    tile.keys = {first, std::min(first + kTileKeys, seen.end)};
    visit(tile, (first - seen.begin) / kTileKeys);
  }
}

// Writes a tile's scores, before causality and the window hide any.
template <typename Real>
void Score(const ScoreTile<Real>& tile, const QueryBlock<Real>& query, const Real* keys,
           Real* scores, Real* slopes, Real* spare) {
  const AttentionProblem<Real>& problem = tile.problem;
  tile.MultiplyInto(scores, keys, query.columns, problem.key_size);
  if (problem.softcap != 0) tile.Cap(scores, slopes);
  if (problem.mask.data != nullptr) tile.AddMask(scores, spare);
}

template <typename Real>
class AttentionForward {
 public:
  AttentionForward(const AttentionProblem<Real>& problem, const Document& document, int64_t head,
                   Scratch<Real> scratch)
      : problem_(problem),
        query_(problem.key_size, scratch),
        output_(problem.value_size, scratch),
        keys_(PackRows(problem.key, document, head / problem.group, problem.key_size, scratch)),
        values_(PackTransposed(problem.value, document, head / problem.group, problem.value_size,
                               scratch)),
        factors_(scratch.Take(kTileSize)),
        spare_(scratch.Take(kTileSize)),
        scores_(scratch.Take(RoundUp(document.keys, kTileKeys) * kTileQueries)) {}

  void Run(const ScoreTile<Real>& block) {
    const auto start = [&](const auto& view) {
      return Start(view, block.document, block.head, block.queries.begin);
    };
    const int64_t count = block.queries.size();
    query_.Read(start(problem_.query), problem_.query.token_stride, count, problem_.scale);
    const bool has_sink = problem_.sinks != nullptr;
    peaks_.fill(has_sink ? problem_.sinks[block.head] : std::numeric_limits<Real>::lowest());
    ForEachTile(block, [&](const auto& tile, int64_t index) { FindPeaks(tile, index); });
    totals_.fill(0);
    output_.Clear();
    ForEachTile(block, [&](const auto& tile, int64_t index) { AddValues(tile, index); });

    PerQuery<Real> reciprocals = {};
    for (int64_t i = 0; i < count; ++i) {
      if (has_sink) totals_[i] += Exponential(problem_.sinks[block.head] - peaks_[i]);
      // A query that sees no key gives zeros.
      reciprocals[i] = totals_[i] == 0 ? 0 : static_cast<Real>(1 / totals_[i]);
      Real* statistics = start(problem_.statistics) + i * problem_.statistics.token_stride;
      statistics[0] = peaks_[i];
      statistics[1] = reciprocals[i];
    }
    output_.Write(reciprocals, count, start(problem_.output), problem_.output.token_stride);
  }

 private:
  void FindPeaks(const ScoreTile<Real>& tile, int64_t index) {
    Real* scores = scores_ + index * kTileSize;
    Score(tile, query_, keys_, scores, spare_, spare_);
    tile.WithHider([&](auto hide) {
      tile.ForEach([=, peaks = peaks_.data()](int64_t at, int64_t column, int32_t distance) {
        const Real score = scores[at] = hide(scores[at], distance);
        peaks[column] = score > peaks[column] ? score : peaks[column];
      });
    });
  }

  void AddValues(const ScoreTile<Real>& tile, int64_t index) {
    Real* weights = scores_ + index * kTileSize;
    tile.ForEach(
        [=, peaks = peaks_.data(), totals = totals_.data()](int64_t at, int64_t column, int32_t) {
          totals[column] += weights[at] = Exponential(weights[at] - peaks[column]);
        });
    if (problem_.dropout_indices.data != nullptr) {
      tile.DrawFactors(factors_, spare_);
      tile.ForEach(
          [=, factors = factors_](int64_t at, int64_t, int32_t) { weights[at] *= factors[at]; });
    }
    tile.AddOverKeys(weights, values_, problem_.value_size, output_.columns);
  }

  const AttentionProblem<Real>& problem_;
  QueryBlock<Real> query_, output_;
  const Real* keys_;
  Bands<Real> values_;
  Real *factors_, *spare_, *scores_;
  alignas(64) PerQuery<Real> peaks_ = {};
  // In fp32, a sum that holds one large weight would lose the many small ones of a long document.
  alignas(64) PerQuery<double> totals_ = {};
};

template <typename Real>
class AttentionBackward {
 public:
  AttentionBackward(const AttentionProblem<Real>& problem,
                    const AttentionGradients<Real>& gradients, const Document& document,
                    int64_t shared_head, Scratch<Real> scratch)
      : problem_(problem),
        gradients_(gradients),
        query_(problem.key_size, scratch),
        of_query_(problem.key_size, scratch),
        of_output_(problem.value_size, scratch),
        keys_(PackRows(problem.key, document, shared_head, problem.key_size, scratch)),
        values_(PackRows(problem.value, document, shared_head, problem.value_size, scratch)),
        transposed_keys_(
            PackTransposed(problem.key, document, shared_head, problem.key_size, scratch)),
        of_keys_(scratch.Take(document.keys * query_.padded)),
        of_values_(scratch.Take(document.keys * of_output_.padded)),
        weights_(scratch.Take(kTileSize)),
        of_scores_(scratch.Take(kTileSize)),
        factors_(scratch.Take(kTileSize)),
        slopes_(scratch.Take(kTileSize)),
        spare_(scratch.Take(kTileSize)) {
    std::fill_n(of_keys_, document.keys * query_.padded, 0);
    std::fill_n(of_values_, document.keys * of_output_.padded, 0);
  }

  void Run(const ScoreTile<Real>& block) {
    const auto start = [&](const auto& view, int64_t query = 0) {
      return Start(view, block.document, block.head, block.queries.begin + query);
    };
    const int64_t count = block.queries.size();
    query_.Read(start(problem_.query), problem_.query.token_stride, count, problem_.scale);
    of_output_.Read(start(gradients_.of_output), gradients_.of_output.token_stride, count, 1);
    peaks_ = reciprocals_ = means_ = {};
    Vectorised([&] {
      for (int64_t i = 0; i < count; ++i) {
        peaks_[i] = start(problem_.statistics, i)[0];
        reciprocals_[i] = start(problem_.statistics, i)[1];
        const Real* output = start(problem_.output, i);
        const Real* arriving = start(gradients_.of_output, i);
        means_[i] = SumByLanes<Real>(problem_.value_size,
                                     [&](int64_t j) { return output[j] * arriving[j]; });
      }
    });
    for (int64_t i = 0; problem_.sinks != nullptr && i < count; ++i) {
      *start(gradients_.of_sinks, i) =
          -Exponential(problem_.sinks[block.head] - peaks_[i]) * reciprocals_[i] * means_[i];
    }
    of_query_.Clear();
    ForEachTile(block, [&](const auto& tile, int64_t) { AddTile(tile); });
    PerQuery<Real> scales;
    scales.fill(problem_.scale);
    of_query_.Write(scales, count, start(gradients_.of_query), gradients_.of_query.token_stride);
  }

  void Finish(const Document& document, int64_t shared_head) const {
    const auto write = [&](const Real* sums, const QueryBlock<Real>& like, HeadsView<Real> to) {
      Vectorised([=] {
        for (int64_t key = 0; key < document.keys; ++key) {
          Real* row = Start(to, document, shared_head, key);
          for (int64_t j = 0; j < like.size; ++j) row[j] = sums[key * like.padded + j] + 0;
        }
      });
    };
    write(of_keys_, query_, gradients_.of_key);
    write(of_values_, of_output_, gradients_.of_value);
  }

 private:
  void AddTile(const ScoreTile<Real>& tile) {
    Score(tile, query_, keys_, weights_, slopes_, spare_);
    tile.MultiplyInto(of_scores_, values_, of_output_.columns, problem_.value_size);
    if (problem_.dropout_indices.data != nullptr) {
      tile.DrawFactors(factors_, spare_);
      Differentiate(tile, [factors = factors_](int64_t at) { return factors[at]; });
    } else {
      Differentiate(tile, [](int64_t) { return Real{1}; });
    }
    if (problem_.softcap != 0) {
      tile.ForEach([of_scores = of_scores_, slopes = slopes_](int64_t at, int64_t, int32_t) {
        of_scores[at] *= slopes[at];
      });
    }
    tile.AddOverQueries(weights_, of_output_.rows, of_output_.padded, of_values_);
    tile.AddOverQueries(of_scores_, query_.rows, query_.padded, of_keys_);
    tile.AddOverKeys(of_scores_, transposed_keys_, problem_.key_size, of_query_.columns);
  }

  // Turns the scores into the weights after dropout, and those weights' gradients into the scores'.
  template <typename Factor>
  void Differentiate(const ScoreTile<Real>& tile, Factor factor_at) const {
    tile.WithHider([&](auto hide) {
      tile.ForEach([=, weights = weights_, of_scores = of_scores_, peaks = peaks_.data(),
                    reciprocals = reciprocals_.data(),
                    means = means_.data()](int64_t at, int64_t column, int32_t distance) {
        const Real weight =
            Exponential(hide(weights[at] - peaks[column], distance)) * reciprocals[column];
        weights[at] = weight * factor_at(at);
        of_scores[at] = weight * (of_scores[at] * factor_at(at) - means[column]);
      });
    });
  }

  const AttentionProblem<Real>& problem_;
  const AttentionGradients<Real>& gradients_;
  QueryBlock<Real> query_, of_query_, of_output_;
  const Real *keys_, *values_;
  Bands<Real> transposed_keys_;
  Real *of_keys_, *of_values_, *weights_, *of_scores_, *factors_, *slopes_, *spare_;
  alignas(64) PerQuery<Real> peaks_ = {};
  alignas(64) PerQuery<Real> reciprocals_ = {};
  // For each query, the mean of its weights' gradients under those weights.
  alignas(64) PerQuery<Real> means_ = {};
};

template <typename Real, typename Pass>
void RunBlocks(const AttentionProblem<Real>& problem, const Document& document, int64_t head,
               Pass& pass) {
  for (int64_t first = 0; first < document.queries; first += kTileQueries)
    pass.Run({problem, document, head, {first, std::min(first + kTileQueries, document.queries)}});
}

}  // namespace

int64_t AttentionScratchSize(int64_t keys, int64_t key_size, int64_t value_size) {
  // The longest vector, with its padding to whole panels or bands.
  const int64_t size = RoundUp(std::max(key_size, value_size) + kBand, kCell);
  const int64_t for_each_key = std::max(2 * size + kTileQueries, 5 * size);
  return RoundUp(keys, kTileKeys) * for_each_key + 6 * kTileQueries * size + 5 * kTileSize;
}

template <typename Real>
void AttendForward(const AttentionProblem<Real>& problem, const Document& document, int64_t head,
                   Real* scratch) {
  AttentionForward<Real> pass(problem, document, head, Scratch(scratch));
  RunBlocks(problem, document, head, pass);
}

template <typename Real>
void AttendBackward(const AttentionProblem<Real>& problem,
                    const AttentionGradients<Real>& gradients, const Document& document,
                    int64_t shared_head, Real* scratch) {
  AttentionBackward<Real> pass(problem, gradients, document, shared_head, Scratch(scratch));
  for (int64_t member = 0; member < problem.group; ++member)
    RunBlocks(problem, document, shared_head * problem.group + member, pass);
  pass.Finish(document, shared_head);
}

template void AttendForward(const AttentionProblem<float>&, const Document&, int64_t, float*);
template void AttendForward(const AttentionProblem<double>&, const Document&, int64_t, double*);
template void AttendBackward(const AttentionProblem<float>&, const AttentionGradients<float>&,
                             const Document&, int64_t, float*);
template void AttendBackward(const AttentionProblem<double>&, const AttentionGradients<double>&,
                             const Document&, int64_t, double*);

}  // namespace lockstep
