#include "worker/engine/mesh/mesh.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {
namespace {

std::vector<int> Count(int size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

Communicator& Process::Group(const std::vector<int>& ranks, const std::string& purpose) {
  // Error messages show the name, so a long list of ranks is shortened and told apart by a hash.
  constexpr size_t kMostListed = 8;
  uint64_t members = 0;
  for (const int rank : ranks) members = HashElement(rank, members);
  const std::string name = absl::StrCat(
      "ranks ",
      ranks.size() <= kMostListed
          ? absl::StrJoin(ranks, ",")
          : absl::StrCat(ranks[0], ",", ranks[1], ",...,", ranks.back(), " #", absl::Hex(members)),
      purpose.empty() ? "" : absl::StrCat(" for ", purpose));
  if (!groups_.contains(name)) {
    const auto own = std::ranges::find(ranks, rank_);
    TORCH_CHECK(own != ranks.end(), "rank ", rank_, " is not among ", absl::StrJoin(ranks, ", "));
    const int size = static_cast<int>(ranks.size());
    groups_[name] =
        size == 1 ? Communicator() : connect_(name, static_cast<int>(own - ranks.begin()), size);
    std::vector<int> hosts;
    for (size_t i = 0; i < ranks.size() && !hosts_.empty(); ++i)
      hosts.push_back(hosts_.at(ranks[i]));
    groups_[name].set_hosts(std::move(hosts));
  }
  return groups_[name];
}

int64_t Process::collectives() const {
  int64_t total = 0;
  for (const auto& [name, group] : groups_) total += group.collectives();
  return total;
}

Mesh::Mesh(Process& process, std::vector<Axis> axes, std::vector<int> ranks)
    : process_(&process), axes_(std::move(axes)), ranks_(std::move(ranks)) {
  int size = 1;
  for (const Axis& axis : axes_) size *= axis.size;
  if (ranks_.empty()) ranks_ = Count(size);
  TORCH_CHECK(std::ssize(ranks_) == size, "the mesh has ", size, " places for ", ranks_.size(),
              " ranks");
  const auto own = std::ranges::find(ranks_, process.rank());
  if (own != ranks_.end()) index_ = static_cast<int>(own - ranks_.begin());
}

size_t Mesh::AxisOf(std::string_view name) const {
  const auto axis = std::ranges::find(axes_, name, &Axis::name);
  TORCH_CHECK(axis != axes_.end(), "the mesh has no axis ", name);
  return axis - axes_.begin();
}

int Mesh::Stride(size_t axis) const {
  int stride = 1;
  while (++axis < axes_.size()) stride *= axes_[axis].size;
  return stride;
}

int Mesh::rank() const {
  TORCH_CHECK(index_, "rank ", process_->rank(), " must be a member of the mesh");
  return *index_;
}

int Mesh::coordinate(size_t axis) const { return rank() / Stride(axis) % axes_.at(axis).size; }

Mesh Mesh::Rotated(int steps) const {
  std::vector<int> ranks = ranks_;
  std::ranges::rotate(ranks, ranks.end() - steps % std::ssize(ranks));
  return {*process_, axes_, ranks};
}

Mesh Mesh::SubMesh(const std::vector<std::string>& names) const {
  std::vector<Axis> kept;
  std::vector<int> places = {rank()};
  for (const std::string& name : names) {
    const size_t axis = AxisOf(name);
    kept.push_back(axes_[axis]);
    for (const int place : std::exchange(places, {})) {
      for (int i = 0; i < axes_[axis].size; ++i)
        places.push_back(place + (i - coordinate(axis)) * Stride(axis));
    }
  }
  for (int& place : places) place = ranks_[place];
  return {*process_, kept, places};
}

Communicator& Mesh::world(const std::string& purpose) const {
  return process_->Group(ranks_, purpose);
}

Communicator& Mesh::group(size_t axis, std::vector<int> coordinates,
                          const std::string& purpose) const {
  std::vector<int> members =
      coordinates.empty() ? Count(axes_.at(axis).size) : std::move(coordinates);
  for (int& member : members)
    member = ranks_.at(rank() + (member - coordinate(axis)) * Stride(axis));
  return process_->Group(members, purpose);
}

}  // namespace lockstep
