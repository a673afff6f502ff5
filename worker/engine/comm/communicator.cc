#include "worker/engine/comm/communicator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/engine/comm/activity.h"

namespace lockstep {
namespace {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

template <typename Action>
auto Guarded(Action action) {
  try {
    return action();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::AcceleratorError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const c10::Error& error) {
    throw CommunicationError(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw CommunicationError(error.what());
  }
}

}  // namespace

std::string Communicator::Label(const char* kind) const {
  return absl::StrCat(kind, " ", collectives_, " of ", name_);
}

// Each work keeps its tensors alive.
template <typename Launch>
Transfer Communicator::Start(const char* kind, Launch launch) {
  ++collectives_;
  return Transfer([works = Works(Guarded(launch)), activity = activity_, label = Label(kind)] {
    const Activity::Waiting waiting(activity, label);
    for (const auto& work : works) Guarded([&] { return work->wait(); });
  });
}

void Transfer::Wait() {
  if (wait_) std::exchange(wait_, nullptr)();
}

Communicator::Communicator(std::shared_ptr<c10d::Backend> backend, at::Device device,
                           std::string name, Activity* activity)
    : backend_(std::move(backend)),
      device_(device),
      name_(std::move(name)),
      activity_(activity),
      rank_(backend_->getRank()),
      size_(backend_->getSize()) {}

Transfer Communicator::AllToAll(std::vector<at::Tensor> receive, std::vector<at::Tensor> send,
                                at::ScalarType dtype) {
  return Exchange("all-to-all", std::move(receive), std::move(send), dtype);
}

Transfer Communicator::Exchange(const char* kind, std::vector<at::Tensor> receive,
                                std::vector<at::Tensor> send, at::ScalarType dtype) {
  if (size_ == 1) return {};
  receive.at(rank_) = send.at(rank_) = at::Tensor();
  if (device_.is_cuda()) {
    const at::Tensor nothing = at::empty({0}, at::TensorOptions(dtype).device(device_));
    for (auto* tensors : {&receive, &send}) {
      std::ranges::replace_if(*tensors, [](const at::Tensor& t) { return !t.defined(); }, nothing);
    }
    return Start(kind, [&] { return Works{backend_->alltoall(receive, send)}; });
  }
  // Gloo's own collectives copy through staging buffers; its messages go straight to their place.
  const int tag = static_cast<int>(collectives_ % (1 << 30));
  return Start(kind, [&] {
    Works works;
    for (int distance = 1; distance < size_; ++distance) {
      const int source = (rank_ + size_ - distance) % size_;
      const int target = (rank_ + distance) % size_;
      std::vector<at::Tensor> in = {receive.at(source)};
      std::vector<at::Tensor> out = {send.at(target)};
      if (in[0].defined() && in[0].numel() > 0) works.push_back(backend_->recv(in, source, tag));
      if (out[0].defined() && out[0].numel() > 0) works.push_back(backend_->send(out, target, tag));
    }
    return works;
  });
}

Transfer Communicator::Broadcast(const at::Tensor& values, int root) {
  std::vector<at::Tensor> receive(size_);
  receive.at(root) = values;
  return Exchange("broadcast", receive, std::vector(size_, rank_ == root ? values : at::Tensor()),
                  values.scalar_type());
}

Transfer Communicator::AllGather(const at::Tensor& whole) {
  if (size_ == 1) return {};
  std::vector<at::Tensor> blocks = whole.view({size_, whole.numel() / size_}).unbind();
  if (device_.is_cpu()) {
    return Exchange("all-gather", blocks, std::vector(size_, blocks[rank_]), whole.scalar_type());
  }
  at::Tensor output = whole;
  return Start("all-gather",
               [&] { return Works{backend_->_allgather_base(output, blocks[rank_])}; });
}

Transfer Communicator::AllReduce(const at::Tensor& values) {
  if (size_ == 1) return {};
  std::vector<at::Tensor> tensors = {values};
  return Start("all-reduce", [&] { return Works{backend_->allreduce(tensors)}; });
}

Transfer Communicator::ReduceScatter(const at::Tensor& block, const at::Tensor& whole) {
  if (size_ == 1) {
    block.copy_(whole);
    return {};
  }
  at::Tensor output = block;
  at::Tensor input = whole;
  return Start("reduce-scatter",
               [&] { return Works{backend_->_reduce_scatter_base(output, input)}; });
}

void Communicator::SumIntegers(std::span<int64_t> numbers) {
  if (size_ == 1 || numbers.empty()) return;
  const at::Tensor here = at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong);
  const at::Tensor there = here.to(device_);
  AllReduce(there).Wait();
  // On a GPU, this is where the host waits.
  const Activity::Waiting waiting(activity_, Label("all-reduce"));
  here.copy_(there);
}

}  // namespace lockstep
