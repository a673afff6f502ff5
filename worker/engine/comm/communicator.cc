#include "worker/engine/comm/communicator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/engine/comm/activity.h"
#include "worker/engine/comm/messenger.h"
#include "worker/engine/comm/span.h"

namespace lockstep {
namespace {

// So few members add up integers in one exchange, where Gloo's ring takes two for each of them.
constexpr int kMostToSumDirectly = 8;

// The work keeps its tensors alive.
std::function<void()> Waiter(c10::intrusive_ptr<c10d::Work> work) {
  return [work = std::move(work)] { work->wait(); };
}

template <typename Action>
auto Guarded(const Action& action) {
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

template <typename Launch>
Transfer Communicator::Start(const char* kind, Launch launch) {
  ++collectives_;
  const Span span(kCommunication, Label(kind));
  return Transfer([await = Guarded(launch), activity = activity_, label = Label(kind)] {
    const Activity::Waiting waiting(activity, label);
    const Span wait(kWaiting, "wait for " + label);
    Guarded(await);
  });
}

void Transfer::Wait() {
  if (wait_) std::exchange(wait_, nullptr)();
}

Communicator::Communicator(std::shared_ptr<c10d::Backend> backend,
                           std::shared_ptr<c10d::Backend> host, at::Device device, std::string name,
                           Activity* activity)
    : backend_(std::move(backend)),
      host_(std::move(host)),
      messenger_(std::make_shared<Messenger>(host_)),
      device_(device),
      name_(std::move(name)),
      activity_(activity),
      rank_(backend_->getRank()),
      size_(backend_->getSize()) {
  if (device.is_cpu()) messenger_->MeetNeighbours();
}

Transfer Communicator::AllToAll(std::vector<at::Tensor> receive, std::vector<at::Tensor> send,
                                at::ScalarType dtype) {
  return Exchange("all-to-all", std::move(receive), std::move(send),
                  at::TensorOptions(dtype).device(device_));
}

Transfer Communicator::Exchange(const char* kind, std::vector<at::Tensor> receive,
                                std::vector<at::Tensor> send, const at::TensorOptions& options) {
  if (size_ == 1) return {};
  receive.at(rank_) = send.at(rank_) = at::Tensor();
  if (options.device().is_cuda()) {
    const at::Tensor nothing = at::empty({0}, options);
    for (auto* tensors : {&receive, &send}) {
      std::ranges::replace_if(*tensors, [](const at::Tensor& t) { return !t.defined(); }, nothing);
    }
    return Start(kind, [&] { return Waiter(backend_->alltoall(receive, send)); });
  }
  // Gloo's own collectives copy through staging buffers; its messages go straight to their place.
  return Start(kind, [&] { return messenger_->Exchange(receive, send); });
}

Transfer Communicator::Broadcast(const at::Tensor& values, int root) {
  std::vector<at::Tensor> receive(size_);
  receive.at(root) = values;
  return Exchange("broadcast", receive, std::vector(size_, rank_ == root ? values : at::Tensor()),
                  values.options());
}

Transfer Communicator::AllGather(const at::Tensor& whole) {
  if (size_ == 1) return {};
  std::vector<at::Tensor> blocks = whole.view({size_, whole.numel() / size_}).unbind();
  if (device_.is_cpu()) {
    return Exchange("all-gather", blocks, std::vector(size_, blocks[rank_]), whole.options());
  }
  at::Tensor output = whole;
  return Start("all-gather",
               [&] { return Waiter(backend_->_allgather_base(output, blocks[rank_])); });
}

Transfer Communicator::AllReduce(const at::Tensor& values) {
  if (size_ == 1) return {};
  if (values.is_cpu() && values.scalar_type() == at::kLong && size_ <= kMostToSumDirectly) {
    const at::Tensor terms = at::stack(std::vector(size_, values));
    Transfer gathering =
        Exchange("all-reduce", terms.unbind(), std::vector(size_, terms[rank_]), terms.options());
    return Transfer([=]() mutable {
      gathering.Wait();
      values.copy_(terms.sum(0));
    });
  }
  std::vector<at::Tensor> tensors = {values};
  c10d::Backend& backend = values.is_cpu() ? *host_ : *backend_;
  return Start("all-reduce", [&] { return Waiter(backend.allreduce(tensors)); });
}

Transfer Communicator::ReduceScatter(const at::Tensor& block, const at::Tensor& whole) {
  if (size_ == 1) {
    block.copy_(whole);
    return {};
  }
  at::Tensor output = block;
  at::Tensor input = whole;
  return Start("reduce-scatter",
               [&] { return Waiter(backend_->_reduce_scatter_base(output, input)); });
}

void Communicator::SumIntegers(std::span<int64_t> numbers) {
  if (size_ == 1 || numbers.empty()) return;
  AllReduce(at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong)).Wait();
}

at::Tensor Communicator::ToHost(const at::Tensor& values) const {
  if (values.is_cpu()) return values;
  const Activity::Waiting waiting(activity_, Label("all-reduce"));
  const Span wait(kWaiting, "wait for the device");
  return values.cpu();
}

}  // namespace lockstep
