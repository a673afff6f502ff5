#include "worker/engine/optim/whole_tensors.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <span>

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;

std::vector<int64_t> MatrixShape(const State& state) {
  return {state.shape.begin() + (state.is_stack ? 1 : 0), state.shape.end()};
}

// The number of elements in one tensor slice of a matrix.
int64_t SliceSize(const State& state, const std::optional<Stripe>& stripe) {
  const int64_t size = c10::multiply_integers(MatrixShape(state));
  return stripe ? size / stripe->period * stripe->width : size;
}

// Returns every member's list.
Tensors AllGatherLists(Communicator& group, const std::vector<int64_t>& own) {
  std::vector<int64_t> lengths(group.size());
  lengths[group.rank()] = std::ssize(own);
  group.SumIntegers(lengths);
  Tensors lists;
  for (const int64_t length : lengths) lists.push_back(at::empty({length}, at::kLong));
  lists[group.rank()] = at::tensor(own);
  group.AllToAllOnHost(lists, Tensors(group.size(), lists[group.rank()])).Wait();
  return lists;
}

}  // namespace

// The worker's copies of a matrix, which it fills and reads slice by slice.
class WholeTensors::Assembly {
 public:
  Assembly(const State& state, size_t count, const at::TensorOptions& options) : state_(state) {
    while (wholes_.size() < count) wholes_.push_back(at::empty(MatrixShape(state), options));
  }

  // Returns a fragment's place in each of the tensors.
  Tensors Locate(const Fragment& fragment) {
    Slice& slice = slices_[fragment.stripe ? fragment.stripe->begin : 0];
    slice.stripe = fragment.stripe;
    Tensors places;
    for (const at::Tensor& whole : wholes_) {
      if (slice.tensors.size() < wholes_.size())
        slice.tensors.push_back(slice.stripe ? whole.new_empty({SliceSize(state_, slice.stripe)})
                                             : whole.view(-1));
      places.push_back(slice.tensors[places.size()].narrow(0, fragment.first, fragment.length));
    }
    return places;
  }

  void Change(const Work& work) {
    ForEachStripe([](const at::Tensor& in_whole, const at::Tensor& own) { in_whole.copy_(own); });
    work.change(wholes_);
    ForEachStripe([](const at::Tensor& in_whole, const at::Tensor& own) { own.copy_(in_whole); });
  }

 private:
  struct Slice {
    std::optional<Stripe> stripe;
    Tensors tensors;
  };

  template <typename Visit>
  void ForEachStripe(Visit visit) const {
    for (const auto& [begin, slice] : slices_) {
      for (size_t i = 0; slice.stripe && i < wholes_.size(); ++i) {
        visit(wholes_[i].view({-1, slice.stripe->period}).narrow(1, begin, slice.stripe->width),
              slice.tensors[i].view({-1, slice.stripe->width}));
      }
    }
  }

  const State& state_;
  Tensors wholes_;
  std::map<int64_t, Slice> slices_;
};

WholeTensors::WholeTensors(const ModelState& state, const std::vector<int>& indices)
    : state_(state), world_(state.layout().mesh.world()) {
  // A fragment travels as these numbers. A period of 0 stands for no stripe.
  enum Field : uint8_t {
    kIndex,
    kExpert,
    kIsOwned,
    kFirst,
    kLength,
    kPeriod,
    kBegin,
    kWidth,
    kFields
  };
  const ModelState::ByEntry weights = [&](int entry) { return state.parameters().Flat(entry); };
  std::vector<int64_t> own;
  for (const int index : indices) {
    for (const int is_owned : {0, 1}) {
      for (const ElementRange& range :
           is_owned == 1 ? state.ShareOf(index, weights) : state.HeldOf(index, weights)) {
        const int64_t size = SliceSize(state.layout().whole.state[index], range.stripe);
        const Stripe stripe = range.stripe.value_or(Stripe{0});
        for (int64_t at = range.first, end = at + range.values.numel(); at < end;) {
          const int64_t length = std::min(size - at % size, end - at);
          own.insert(own.end(), {index, at / size, is_owned, at % size, length, stripe.period,
                                 stripe.begin, stripe.width});
          at += length;
        }
      }
    }
  }

  std::map<std::pair<int64_t, int64_t>, Matrix> by_place;
  const Tensors lists = AllGatherLists(world_, own);
  for (int rank = 0; rank < world_.size(); ++rank) {
    for (int64_t at = 0; at < lists[rank].numel(); at += kFields) {
      const int64_t* fields = lists[rank].const_data_ptr<int64_t>() + at;
      Matrix& matrix = by_place[{fields[kIndex], fields[kExpert]}];
      matrix.index = static_cast<int>(fields[kIndex]);
      matrix.expert = fields[kExpert];
      Fragment fragment = {rank, fields[kFirst], fields[kLength], {}};
      if (fields[kPeriod] > 0) fragment.stripe = {fields[kPeriod], fields[kBegin], fields[kWidth]};
      (fields[kIsOwned] == 1 ? matrix.fetched : matrix.held).push_back(fragment);
    }
  }
  std::vector<Matrix> matrices;
  for (auto& [place, matrix] : by_place) matrices.push_back(std::move(matrix));
  Assign(std::move(matrices));
}

// The costliest matrix comes first, and goes to the holder that has the least work so far.
void WholeTensors::Assign(std::vector<Matrix> matrices) {
  const auto cost = [this](const Matrix& matrix) {
    const std::vector<int64_t> shape = MatrixShape(state_.layout().whole.state[matrix.index]);
    return c10::multiply_integers(shape) * (shape.empty() ? 1 : std::ranges::min(shape));
  };
  std::ranges::stable_sort(matrices, std::greater(), cost);
  std::vector<int64_t> costs(world_.size());
  std::vector<size_t> counts(world_.size());
  for (Matrix& matrix : matrices) {
    const int worker = matrix.worker = std::ranges::min(matrix.held, {}, [&](const Fragment& one) {
                                         return costs[one.rank];
                                       }).rank;
    costs[worker] += cost(matrix);
    for (const Fragment& own : matrix.held) {
      if (own.rank != worker) continue;
      std::erase_if(matrix.fetched, [&](const Fragment& other) {
        return other.stripe == own.stripe && other.first >= own.first &&
               other.first + other.length <= own.first + own.length;
      });
    }
    if (waves_.size() <= counts[worker]) waves_.emplace_back();
    waves_[counts[worker]++].push_back(std::move(matrix));
  }
}

void WholeTensors::Run(const std::map<int, Work>& work) const {
  for (const std::vector<Matrix>& wave : waves_) {
    std::vector<const Matrix*> due;
    for (const Matrix& matrix : wave) {
      if (work.contains(matrix.index)) due.push_back(&matrix);
    }
    RunWave(due, work);
  }
}

Tensors WholeTensors::Locate(const Matrix& matrix, const Fragment& fragment,
                             const Work& work) const {
  const int64_t first =
      matrix.expert * SliceSize(state_.layout().whole.state[matrix.index], fragment.stripe) +
      fragment.first;
  Tensors places;
  for (const ModelState::ByEntry& tensors : work.tensors) {
    for (const ElementRange& range : state_.HeldOf(matrix.index, tensors)) {
      const int64_t at = first - range.first;
      if (range.stripe == fragment.stripe && at >= 0 && at < range.values.numel())
        places.push_back(range.values.narrow(0, at, fragment.length));
    }
  }
  return places;
}

void WholeTensors::RunWave(const std::vector<const Matrix*>& wave,
                           const std::map<int, Work>& work) const {
  const int own = world_.rank();
  // By peer: what this rank holds of the peer's matrix, and where the peer's elements of this
  // rank's matrix belong. Each is there once for the way to the worker, and once for the way back.
  struct Way {
    std::map<int, Tensors> shards, places;
  };
  Way there;
  Way back;
  std::optional<Assembly> assembly;
  const Work* own_work = nullptr;
  std::map<int, at::ScalarType> dtypes;  // By worker.
  bool has_messages = false;
  for (const Matrix* matrix : wave) {
    const Work& todo = work.at(matrix->index);
    dtypes[matrix->worker] = todo.dtype;
    if (matrix->worker == own) {
      own_work = &todo;
      assembly.emplace(state_.layout().whole.state[matrix->index], todo.tensors.size(),
                       at::TensorOptions(todo.dtype).device(state_.layout().mesh.device()));
    }
    const auto add = [&](const Fragment& fragment, Way& way) {
      has_messages = has_messages || fragment.rank != matrix->worker;
      if (fragment.rank == own)
        std::ranges::copy(Locate(*matrix, fragment, todo),
                          std::back_inserter(way.shards[matrix->worker]));
      if (matrix->worker == own)
        std::ranges::copy(assembly->Locate(fragment),
                          std::back_inserter(way.places[fragment.rank]));
    };
    for (const Fragment& fragment : matrix->fetched) add(fragment, there);
    for (const Fragment& fragment : matrix->held) {
      add(fragment, back);
      if (fragment.rank == matrix->worker) add(fragment, there);
    }
  }

  // Copies the tensors `from[peer]` of each rank to the tensors `to[rank]` of that peer.
  const auto carry = [&](const std::map<int, Tensors>& from, const std::map<int, Tensors>& to,
                         bool is_to_worker) {
    Tensors send(world_.size());
    Tensors receive(world_.size());
    const auto lengths_of = [](const Tensors& tensors) {
      std::vector<int64_t> lengths;
      for (const at::Tensor& tensor : tensors) lengths.push_back(tensor.numel());
      return lengths;
    };
    for (const auto& [peer, tensors] : from) {
      if (peer != own) send[peer] = at::cat(tensors).to(dtypes[is_to_worker ? peer : own]);
    }
    for (const auto& [peer, tensors] : to) {
      if (peer == own) continue;
      receive[peer] = tensors[0].new_empty({c10::sum_integers(lengths_of(tensors))},
                                           dtypes[is_to_worker ? own : peer]);
    }
    if (has_messages) world_.AllToAll(receive, send).Wait();
    for (const auto& [peer, tensors] : to) {
      const Tensors arrived =
          peer == own ? from.at(own) : receive[peer].split_with_sizes(lengths_of(tensors));
      for (size_t i = 0; i < tensors.size(); ++i) tensors[i].copy_(arrived[i]);
    }
  };
  carry(there.shards, there.places, /*is_to_worker=*/true);
  if (assembly) assembly->Change(*own_work);
  carry(back.places, back.shards, /*is_to_worker=*/false);
}

}  // namespace lockstep
