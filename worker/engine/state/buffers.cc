#include "worker/engine/state/buffers.h"

#include <ATen/ops/empty.h>

namespace lockstep {
namespace {

at::Tensor Empty(const State& state, at::IntArrayRef shape, const Mesh& mesh) {
  return at::empty(shape, at::TensorOptions(state.dtype).device(mesh.device()));
}

// Returns the placement that puts all `elements` at one coordinate of an axis.
Placement OnlyAt(int coordinate, int size, int64_t elements) {
  std::vector<int64_t> boundaries(coordinate + 1, 0);
  boundaries.resize(size + 1, elements);
  return Placement::Shard(0, std::move(boundaries));
}

}  // namespace

Buffers::Buffers(const Mesh& mesh, const Graph& graph, const Deal& deal)
    : mesh_(mesh), graph_(graph), deal_(deal) {
  for (int index = 0; index < std::ssize(graph.state); ++index) {
    const State& state = graph.state[index];
    if (state.role == State::kParameter) continue;
    for (const int copy :
         state.role == State::kWritten ? deal.TilesOf(mesh.rank()) : std::vector{0}) {
      held_[{index, copy}] = Empty(state, state.shape, mesh);
    }
  }
}

int Buffers::Copies(int index) const {
  const State::Role role = graph_.state[index].role;
  return role == State::kWritten ? deal_.tiles : role == State::kConstant ? 1 : 0;
}

std::vector<at::Tensor> Buffers::Held() const {
  std::vector<at::Tensor> held;
  for (const auto& [key, copy] : held_) held.push_back(copy);
  return held;
}

DistributedTensor Buffers::Flat(int index, int copy) const {
  const State& state = graph_.state[index];
  std::vector<Placement> placements(2, Placement::Replicate());
  if (state.role == State::kWritten) {
    const int rank = deal_.RankOf(copy);
    placements = {OnlyAt(rank / deal_.shard, deal_.replicate, state.elements()),
                  OnlyAt(rank % deal_.shard, deal_.shard, state.elements())};
  }
  const auto found = held_.find({index, copy});
  return {mesh_,
          {state.elements()},
          std::move(placements),
          found == held_.end() ? Empty(state, {0}, mesh_) : found->second.view(-1)};
}

void Buffers::Bind(int tile, Values& values) const {
  for (int index = 0; index < std::ssize(graph_.state); ++index) {
    const State& state = graph_.state[index];
    if (state.role == State::kParameter) continue;
    // A write may give the tensor an autograd history, which must not outlast the micro-batch.
    values[state.value] = held_.at({index, state.role == State::kWritten ? tile : 0}).detach();
  }
}

void Buffers::ShareFirstTile() {
  Communicator& world = mesh_.world();
  for (int index = 0; index < std::ssize(graph_.state); ++index) {
    const State& state = graph_.state[index];
    if (state.role != State::kWritten) continue;
    // Rank 0 runs the first micro-batch.
    const bool has_it = world.rank() == 0;
    shared_[index] = has_it ? held_.at({index, 0}) : Empty(state, state.shape, mesh_);
    world.Broadcast(shared_[index], 0).Wait();
  }
}

void Buffers::Broadcast() {
  ShareFirstTile();
  for (const auto& [key, copy] : held_) {
    const State& state = graph_.state[key.first];
    if (state.role == State::kWritten && state.is_saved) copy.copy_(shared_.at(key.first));
  }
}

void Buffers::BindShared(Values& values) const {
  for (int index = 0; index < std::ssize(graph_.state); ++index) {
    const State& state = graph_.state[index];
    if (state.role == State::kConstant) values[state.value] = held_.at({index, 0});
    if (state.role == State::kWritten) values[state.value] = shared_.at(index).clone();
  }
}

}  // namespace lockstep
