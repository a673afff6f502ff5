#include "worker/engine/ops/experts/service.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/autograd.h>

#include "worker/engine/portable/scope.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {
namespace {

using at::Tensor;

enum StackIndex : uint8_t { kUpStack, kUpBiasStack, kDownStack, kDownBiasStack };

// Where an expert's rows lie in a message depends on the mesh, and a vendor's kernels choose their
// order of summation by the alignment. The stacks are aligned for each expert; see State.
bool IsAlignedForVendor(const Tensor& rows) {
  const int64_t alignment = rows.is_cuda() ? 256 : 64;
  return PortableScope::IsOn() || rows.storage_offset() * rows.element_size() % alignment == 0;
}

Tensor AlignedForVendor(const Tensor& rows) {
  return IsAlignedForVendor(rows) ? rows : rows.clone();
}

void ProductInto(Tensor result, const Tensor& left, const Tensor& right) {
  if (!IsAlignedForVendor(result)) {
    result.copy_(left.mm(right));
    return;
  }
  at::mm_out(result, left, right);
}

// Returns the stacks without their copies, with matrices as [experts, in, out].
std::vector<Tensor> StacksToMultiplyBy(std::vector<Tensor> stacks, bool is_transposed) {
  for (size_t which = 0; which < stacks.size(); ++which) {
    if (!stacks[which].defined()) continue;
    const bool has_matrices = which == kUpStack || which == kDownStack;
    stacks[which] = stacks[which].detach();
    if (stacks[which].dim() == (has_matrices ? 4 : 3)) stacks[which] = stacks[which][0];
    if (has_matrices && !is_transposed) stacks[which] = stacks[which].mT();
  }
  return stacks;
}

// Multiplies the rows of each expert from `first_expert` on by its matrix. `biases` may be
// undefined.
void MapRows(const Tensor& rows, int64_t first_expert, std::span<const int64_t> loads,
             const Tensor& matrices, const Tensor& biases, const Tensor& result) {
  int64_t first = 0;
  for (int64_t i = 0; i < std::ssize(loads); first += loads[i++]) {
    if (loads[i] == 0) continue;
    const Tensor own = result.narrow(0, first, loads[i]);
    ProductInto(own, AlignedForVendor(rows.narrow(0, first, loads[i])),
                matrices[first_expert + i].to(rows.scalar_type()));
    if (biases.defined()) own.add_(biases[first_expert + i].to(rows.scalar_type()));
  }
}

// Writes each expert's sum over its rows of leftᵀ × right, or of `left` if `right` is undefined.
void SumOverRows(const Tensor& left, const Tensor& right, std::span<const int64_t> loads,
                 const Tensor& sums) {
  int64_t first = 0;
  for (int64_t i = 0; i < std::ssize(loads); first += loads[i++]) {
    const auto own = [&](const Tensor& all) {
      return AlignedForVendor(all.narrow(0, first, loads[i]));
    };
    if (loads[i] == 0) {
      sums[i].zero_();
    } else if (right.defined()) {
      ProductInto(sums[i], own(left).t(), own(right));
    } else {
      sums[i].copy_(own(left).sum(0));
    }
  }
}

}  // namespace

ExpertService::ExpertService(ExpertPeers peers, std::vector<int64_t> loads, Settings settings)
    : peers_(std::move(peers)), settings_(std::move(settings)), loads_(peers_.size()) {
  if (peers_.is_stand_in) std::ranges::fill(loads, 0);
  const auto experts_of = [&](int peer) {
    const TileRange experts = PartOf(static_cast<int>(loads.size()), peers_.size(), peer);
    return std::span(loads).subspan(experts.begin, experts.size());
  };
  const auto wrap = [](std::span<int64_t> numbers) {
    return at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong);
  };
  const std::span<int64_t> own = experts_of(peers_.rank());
  Tensors send;
  Tensors receive;
  for (int peer = 0; peer < peers_.size(); ++peer) {
    sent_.push_back(c10::sum_integers(experts_of(peer).begin(), experts_of(peer).end()));
    loads_[peer].assign(own.begin(), own.end());
    send.push_back(wrap(experts_of(peer)));
    receive.push_back(wrap(loads_[peer]));
  }
  if (peers_.size() > 1) peers_.group->AllToAllOnHost(receive, send).Wait();
}

Tensor ExpertService::Forward(const Tensor& routed, const Tensors& stacks) {
  // On a CPU one expert's rows stay in the cache from map to map, and a vendor's elementwise
  // kernels must not see rows that only some meshes join. On a GPU, large tasks save launches.
  const int experts = static_cast<int>(loads_[0].size());
  const int count = routed.is_cuda() ? std::min(peers_.size() > 1 ? 2 : 1, experts) : experts;
  for (const std::vector<int64_t>& loads : loads_) {
    std::vector<Task>& tasks = tasks_.emplace_back();
    int64_t first_row = 0;
    for (int index = 0; index < count; first_row += tasks[index++].rows) {
      const TileRange range = PartOf(experts, count, index);
      const std::vector<int64_t> own(loads.begin() + range.begin, loads.begin() + range.end);
      tasks.push_back({range.begin, own, first_row, c10::sum_integers(own)});
    }
  }

  const Tensors maps = StacksToMultiplyBy(stacks, settings_.is_transposed);
  TORCH_CHECK(maps[kUpStack].dim() == 3 && maps[kUpStack].size(0) == experts &&
                  maps[kDownStack].dim() == 3 && maps[kDownStack].size(2) == routed.size(1),
              "its weights do not fit ", experts, " experts of the width ", routed.size(1));
  const Work work = [&](Task& task, const Tensor& arrived, const Tensor& result) {
    // A view of this rank's own rows would keep those for all other ranks alive too.
    const bool is_own = peers_.size() > 1 && arrived.is_alias_of(routed);
    if (stacks[kUpStack].requires_grad()) task.into_up = is_own ? arrived.clone() : arrived;
    task.from_up = arrived.new_empty({task.rows, maps[kUpStack].size(2)});
    MapRows(arrived, task.first_expert, task.loads, maps[kUpStack], maps[kUpBiasStack],
            task.from_up);
    MapRows(settings_.gate(task.from_up), task.first_expert, task.loads, maps[kDownStack],
            settings_.adds_down_bias ? maps[kDownBiasStack] : Tensor(), result);
  };
  return RoundTrip(routed.detach(), /*returns=*/true, work, [] {});
}

ExpertService::Tensors ExpertService::Backward(const Tensor& gradient, const Tensors& stacks) {
  const Tensors maps = StacksToMultiplyBy(stacks, settings_.is_transposed);
  const Work work = [&](Task& task, const Tensor& arrived, const Tensor& result) {
    task.of_down = arrived;
    const Tensor leaf = std::exchange(task.from_up, {}).requires_grad_();
    const Tensor inner = [&] {
      const c10::AutoGradMode mode(true);
      return settings_.gate(leaf);
    }();
    task.into_down = inner.detach();
    const Tensor of_inner = arrived.new_empty(inner.sizes());
    MapRows(arrived, task.first_expert, task.loads, maps[kDownStack].mT(), {}, of_inner);
    task.of_up = torch::autograd::grad({inner}, {leaf}, {of_inner})[0].contiguous();
    if (result.defined())
      MapRows(task.of_up, task.first_expert, task.loads, maps[kUpStack].mT(), {}, result);
  };
  Tensors gradients(1 + stacks.size());
  const auto differentiate_stacks = [&] {
    for (size_t which = 0; which < stacks.size(); ++which) {
      if (stacks[which].defined() && stacks[which].requires_grad())
        gradients[1 + which] = StackGradient(stacks[which], which);
    }
  };
  gradients[0] = RoundTrip(gradient, settings_.differentiates_rows, work, differentiate_stacks);
  return gradients;
}

Tensor ExpertService::RoundTrip(const Tensor& routed, bool returns, const Work& work,
                                const std::function<void()>& meanwhile) {
  const int size = peers_.size();
  const int own = peers_.rank();
  Tensor results = returns ? routed.new_empty(routed.sizes()) : Tensor();
  if (returns && peers_.is_stand_in) results.zero_();
  const auto by_peer = [&](const Tensor& all) {
    return all.defined() ? all.narrow(0, 0, c10::sum_integers(sent_)).split_with_sizes(sent_)
                         : Tensors(size);
  };
  const Tensors leaving = by_peer(routed);
  const Tensors returning = by_peer(results);
  Tensors arrived(size);
  Tensors answers(size);
  arrived[own] = leaving[own];
  answers[own] = returning[own];
  for (int source = 0; source < size; ++source) {
    if (source != own)
      arrived[source] = routed.new_empty({c10::sum_integers(loads_[source]), routed.size(1)});
  }
  const auto serve = [&](int source, std::span<Task> tasks) {
    const auto rows_of = [](const Task& task, const Tensor& all) {
      return all.defined() ? all.narrow(0, task.first_row, task.rows) : all;
    };
    for (Task& task : tasks) {
      if (task.rows > 0) work(task, rows_of(task, arrived[source]), rows_of(task, answers[source]));
    }
  };

  // Half of this rank's own rows hide the way out. Each peer's rows then hide the way back of the
  // peer's before, and the other half hides the last one's.
  const std::span<Task> own_tasks = tasks_[own];
  Transfer way_out = size > 1 ? peers_.group->AllToAll(arrived, leaving) : Transfer();
  serve(own, own_tasks.first(own_tasks.size() / 2));
  way_out.Wait();
  std::vector<Transfer> ways_back;
  for (int distance = 1; distance < size; ++distance) {
    const int source = (own + size - distance) % size;
    const int server = (own + distance) % size;
    if (returns) answers[source] = routed.new_empty(arrived[source].sizes());
    serve(source, tasks_[source]);
    if (!returns) continue;
    Tensors send(size);
    Tensors receive(size);
    send[source] = answers[source];
    receive[server] = returning[server];
    ways_back.push_back(peers_.group->AllToAll(receive, send));
  }
  serve(own, own_tasks.subspan(own_tasks.size() / 2));
  meanwhile();
  for (Transfer& transfer : ways_back) transfer.Wait();
  return results;
}

Tensor ExpertService::StackGradient(const Tensor& stack, size_t which) const {
  // A micro-batch's term has the dtype of the products, and terms are added in fp32 or wider.
  const auto dtype =
      peers_.size() > 1 ? at::toOpMathType(stack.scalar_type()) : stack.scalar_type();
  Tensor gradient = stack.new_empty(stack.sizes(), dtype);
  if (which == kDownBiasStack && !settings_.adds_down_bias) return gradient.zero_();
  const auto write_term = [&](const Task& task, const Tensor& term) {
    if (task.rows == 0) {
      term.zero_();
      return;
    }
    Tensor left = which < kDownStack ? task.of_up : task.of_down;
    Tensor right = which == kUpStack     ? task.into_up
                   : which == kDownStack ? task.into_down
                                         : Tensor();
    if (right.defined() && settings_.is_transposed) std::swap(left, right);
    const Tensor sums = left.dtype() == term.dtype() ? term : left.new_empty(term.sizes());
    SumOverRows(left, right, task.loads, sums);
    if (!sums.is_same(term)) term.copy_(sums);
  };
  const int first_tile = peers_.sums[0].begin;
  for (int64_t copy = 0; copy < std::ssize(peers_.sums); ++copy) {
    const TileRange tiles = peers_.sums[copy];
    const Tensor all = peers_.size() > 1 ? gradient[copy] : gradient;
    for (size_t index = 0; index < tasks_[0].size(); ++index) {
      const Task& any = tasks_[0][index];
      const Tensor place = all.narrow(0, any.first_expert, std::ssize(any.loads));
      // The tree sum gathers in its first term.
      TreeSum<Tensor> sum(peers_.tiles);
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const Tensor term = tile == tiles.begin ? place : place.new_empty(place.sizes());
        write_term(tasks_[tile - first_tile][index], term);
        sum.Add(tile, term);
      }
    }
  }
  return gradient;
}

}  // namespace lockstep
