#include "coordinator/cluster/recovery.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/spec/run_spec.h"

namespace lockstep {
namespace {

// The sizes of a mesh's axes. Those that save the most memory come first, and shrink last.
using AxisSizes = std::array<int, 7>;

AxisSizes SizesOf(const v1::MeshShape& mesh) {
  return {ExpertRanks(mesh),  mesh.shard(),    mesh.tensor(),   mesh.spatial(),
          ContextRanks(mesh), mesh.pipeline(), mesh.replicate()};
}

AxisSizes LeastSizes(const v1::Run& run) {
  AxisSizes least = SizesOf(MinMesh(run.spec()));
  std::ranges::transform(least, SizesOf(run.spec().mesh()), least.begin(), std::ranges::min);
  return least;
}

// Tries all sizes from `most` down to `least`, and keeps the first mesh with the most ranks.
struct MeshSearch {
  void Try(size_t axis, int ranks) {
    if (axis == sizes.size()) {
      if (ranks > best_ranks) std::tie(best, best_ranks) = std::pair(sizes, ranks);
      return;
    }
    for (sizes[axis] = std::min(most[axis], slots / ranks);
         sizes[axis] >= least[axis] && best_ranks < slots; --sizes[axis]) {
      Try(axis + 1, ranks * sizes[axis]);
    }
  }

  AxisSizes least;
  AxisSizes most;
  int slots;
  AxisSizes sizes = {};
  AxisSizes best = {};
  int best_ranks = 0;
};

}  // namespace

std::optional<v1::MeshShape> LargestMesh(const v1::Run& run, int slots) {
  if (slots >= RankCount(run.spec().mesh())) return run.spec().mesh();
  MeshSearch search = {LeastSizes(run), SizesOf(run.spec().mesh()), slots};
  search.Try(0, 1);
  if (search.best_ranks <= run.too_few_ranks()) return std::nullopt;
  v1::MeshShape mesh;
  mesh.set_expert(search.best[0]);
  mesh.set_shard(search.best[1]);
  mesh.set_tensor(search.best[2]);
  mesh.set_spatial(search.best[3]);
  mesh.set_context(search.best[4]);
  mesh.set_pipeline(search.best[5]);
  mesh.set_replicate(search.best[6]);
  return WithAllAxes(mesh);
}

int FewestRanks(const v1::Run& run) {
  int ranks = 1;
  for (const int size : LeastSizes(run)) ranks *= size;
  ranks = std::max(ranks, run.too_few_ranks() + 1);
  while (!LargestMesh(run, ranks)) ++ranks;
  return ranks;
}

absl::Duration StepTimeoutOn(const v1::Run& run, const v1::MeshShape& mesh) {
  // A probe computes in fp64 or traces each operator, and measures every tensor.
  constexpr int kProbeSlowdown = 30;
  const v1::MeshShape& given = run.has_submitted_mesh() ? run.submitted_mesh() : run.spec().mesh();
  return std::min(
      StepTimeout(run.spec()) * Slowdown(given, mesh) * (run.has_probe() ? kProbeSlowdown : 1),
      absl::Hours(10 * 24));
}

std::pair<const v1::AttemptRecord::Part*, int> LocateRank(const v1::AttemptRecord& attempt,
                                                          int rank) {
  for (const v1::AttemptRecord::Part& part : attempt.parts()) {
    const auto found = std::ranges::find(part.ranks(), rank, &v1::Assignment::Rank::rank);
    if (found != part.ranks().end()) return {&part, found->slot()};
  }
  return {nullptr, 0};
}

v1::Failure ExplainStall(const v1::AttemptRecord& attempt) {
  std::vector<v1::Position> all(attempt.positions().begin(), attempt.positions().end());
  std::erase_if(all, [&](const v1::Position& at) { return !LocateRank(attempt, at.rank()).first; });
  // The likelier causes of the stall come first.
  enum Activity : uint8_t { kHung, kWorking, kWaiting };
  const auto activity = [](const v1::Position& at) {
    return at.silent() || at.gpu_hangs() ? kHung : at.collective().empty() ? kWorking : kWaiting;
  };
  std::ranges::sort(all, {}, [&](const auto& at) { return std::pair(activity(at), at.rank()); });
  v1::Failure failure = attempt.failure();
  if (all.empty()) return failure;

  const v1::Position& first = all[0];
  const int step = std::ranges::max(all, {}, &v1::Position::step).step();
  std::string text =
      absl::StrCat(step == 0 ? "before its first step" : absl::StrCat("in step ", step), " (",
                   failure.text(), ")");
  if (activity(first) == kWaiting) {
    text = absl::StrCat("the ranks cannot reach one another ", text);
  } else {
    const char* what = first.silent()      ? " stalled "
                       : first.gpu_hangs() ? " has a GPU that hung "
                                           : " was still at work ";
    text = absl::StrCat("rank ", first.rank(), " on worker ",
                        LocateRank(attempt, first.rank()).first->worker().name(), what, text);
  }
  // Only a hung rank counts against its slot. One that is at work may just have too long a step.
  if (activity(first) == kHung) failure.set_rank(first.rank());
  const auto waiting = std::ranges::find(all, kWaiting, activity);
  if (waiting != all.end())
    absl::StrAppend(&text, "; rank ", waiting->rank(), " waits in ", waiting->collective());
  failure.set_text(text);
  return failure;
}

}  // namespace lockstep
