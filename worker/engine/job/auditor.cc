#include "worker/engine/job/auditor.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/spec/operator_text.h"
#include "common/status.h"
#include "worker/engine/device/device.h"
#include "worker/engine/job/feeder.h"
#include "worker/engine/job/task_session.h"

namespace lockstep {
namespace {

std::vector<int64_t> FingerprintsOf(const Tracer& tracer, const Session& session) {
  std::vector<int64_t> fingerprints = tracer.Fingerprints();
  // The order of the backend's own sums may depend on the network's topology, so they are not
  // compared.
  fingerprints.push_back(session.options().is_ordered ? session.FingerprintOfLocalGradients() : 0);
  return fingerprints;
}

std::set<int> Common(const std::set<int>& one, const std::set<int>& other) {
  std::set<int> both;
  std::ranges::set_intersection(one, other, std::inserter(both, both.end()));
  return both;
}

}  // namespace

Auditor::Auditor(const Task& task, const Mesh& mesh, const Session& session, Activity& activity)
    : task_(task),
      mesh_(mesh),
      session_(session),
      activity_(activity),
      ranks_(mesh.world().size()),
      tracer_(session.part(), /*takes_sums=*/false) {
  for (const at::Tensor& buffer : session.LocalBuffers()) buffers_.push_back(buffer.clone());
}

absl::Status Auditor::Check(int step) {
  std::vector<Pass> passes = {{0, FingerprintsOf(tracer_, session_)}};
  ASSIGN_OR_RETURN(passes.emplace_back(), Repeat(step, 1));
  const std::optional<Dispute> first = Compare(passes[0], passes[1]);
  if (!first) return absl::OkStatus();

  // A third device breaks the tie. With two devices, only one that contradicts itself can be named.
  for (int rotation = 2; rotation <= (ranks_ == 2 ? 3 : 2); ++rotation) {
    ASSIGN_OR_RETURN(passes.emplace_back(), Repeat(step, rotation));
  }
  std::set<int> suspects = first->suspects;
  size_t disputes = 1;
  for (size_t later = 2; later < passes.size(); ++later) {
    for (size_t earlier = 0; earlier < later; ++earlier) {
      const std::optional<Dispute> dispute = Compare(passes[earlier], passes[later]);
      if (!dispute) continue;
      suspects = Common(suspects, dispute->suspects);
      ++disputes;
    }
  }
  const bool is_in_sum = first->position + 1 == passes[0].fingerprints.size();
  const std::string what = absl::StrCat(
      is_in_sum ? "the sum of the gradients" : OperatorText(tracer_.OperatorAt(first->position)),
      " in step ", step);
  if (suspects.size() == 1)
    throw WrongResult("its device gave a wrong result for " + what, *suspects.begin(),
                      /*would_recur=*/false);
  // Only one pass is at odds with the others.
  if (disputes < passes.size())
    throw WrongResult("some device gave a wrong result, once, for " + what, std::nullopt,
                      /*would_recur=*/false);
  throw WrongResult(
      absl::StrCat("the devices of ranks ", absl::StrJoin(first->suspects, " and "),
                   " disagree on ", what, ", and no other could settle it; test them"),
      std::nullopt, /*would_recur=*/true);
}

absl::StatusOr<Auditor::Pass> Auditor::Repeat(int step, int rotation) const {
  activity_.Advance(step);
  ASSIGN_OR_RETURN(const auto shadow, OpenSession(task_, mesh_.Rotated(rotation)));
  shadow->set_scaler(session_.scaler());
  Shift(session_.LocalParameters(), shadow->LocalParameters(), -rotation);
  Shift(buffers_, shadow->LocalBuffers(), -rotation);
  ASSIGN_OR_RETURN(std::vector<Tile> tiles,
                   Feeder(task_, shadow->own_tiles(), mesh_.device(), step - 1).NextStep());
  Tracer tracer(shadow->part(), /*takes_sums=*/false);
  shadow->Forward(step, std::move(tiles), {.tracer = &tracer});
  shadow->Backward();
  CheckNoFallback(mesh_.device());

  std::vector<int64_t> found = FingerprintsOf(tracer, *shadow);
  Pass pass = {rotation, found};
  const auto wrap = [](std::vector<int64_t>& numbers) {
    return at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong);
  };
  const at::Tensor arriving = wrap(pass.fingerprints).to(mesh_.device());
  Shift({wrap(found).to(mesh_.device())}, {arriving}, rotation);
  wrap(pass.fingerprints).copy_(arriving);
  return pass;
}

void Auditor::Shift(const std::vector<at::Tensor>& from, const std::vector<at::Tensor>& to,
                    int distance) const {
  Communicator& world = mesh_.world();
  const int ahead = (distance % ranks_ + ranks_) % ranks_;
  // Ranks hold different numbers of tensors, and all must take part in every exchange.
  std::vector<int64_t> counts(ranks_);
  counts[world.rank()] = std::ssize(from);
  world.SumIntegers(counts);
  const auto flat = [](const std::vector<at::Tensor>& tensors, int64_t i) {
    return i < std::ssize(tensors) ? tensors[i].view(-1) : at::Tensor();
  };
  for (int64_t i = 0; i < std::ranges::max(counts); ++i) {
    std::vector<at::Tensor> send(ranks_);
    std::vector<at::Tensor> receive(ranks_);
    send[(world.rank() + ahead) % ranks_] = flat(from, i);
    receive[(world.rank() + ranks_ - ahead) % ranks_] = flat(to, i);
    if (ahead == 0 && i < std::ssize(from)) to[i].copy_(from[i]);
    world.AllToAll(receive, send).Wait();
  }
}

std::optional<Auditor::Dispute> Auditor::Compare(const Pass& one, const Pass& other) const {
  const int64_t length = std::ssize(one.fingerprints);
  std::vector<int64_t> firsts(ranks_);
  firsts[mesh_.rank()] =
      std::ranges::mismatch(one.fingerprints, other.fingerprints).in1 - one.fingerprints.begin();
  mesh_.world().SumIntegers(firsts);
  const int64_t first = std::ranges::min(firsts);
  if (first == length) return std::nullopt;

  // A device that is always wrong spoils both places in which it ran. One that is wrong within a
  // collective spoils every place that the collective reaches.
  std::set<int> any;
  std::optional<std::set<int>> all;
  for (int place = 0; place < ranks_; ++place) {
    if (firsts[place] != first) continue;
    const auto player = [&](const Pass& pass) {
      return (place + ranks_ - pass.rotation % ranks_) % ranks_;
    };
    const std::set<int> pair = {player(one), player(other)};
    any.insert(pair.begin(), pair.end());
    all = all ? Common(*all, pair) : pair;
  }
  return Dispute{static_cast<size_t>(first), all->empty() ? any : *all};
}

}  // namespace lockstep
