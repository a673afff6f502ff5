#include "worker/engine/comm/communicator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "worker/engine/comm/activity.h"
#include "worker/engine/comm/bytes.h"
#include "worker/engine/comm/messenger.h"
#include "worker/engine/comm/timed_scope.h"

namespace lockstep {
namespace {

// A group of at most this size adds up integers in a single exchange. Gloo's ring would take two
// exchanges for each member.
constexpr int kMostToSumDirectly = 8;

// Returns a function that waits for `work`, which keeps its tensors alive meanwhile.
std::function<void()> Waiter(c10::intrusive_ptr<c10d::Work> work) {
  return [work = std::move(work)] { work->wait(); };
}

// Runs `action`, and turns the backend's errors into CommunicationError. Errors of this rank's own
// memory or device pass unchanged.
template <typename Action>
auto TranslatingErrors(const Action& action) {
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
  const TimedScope timed(kCommunication, Label(kind));
  return Transfer([await = TranslatingErrors(launch), activity = activity_, label = Label(kind)] {
    const Activity::Waiting waiting(activity, label);
    const TimedScope wait(kWaiting, "wait for " + label, label);
    TranslatingErrors(await);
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
  if (backend_ == host_) messenger_->OpenMailboxes();
}

Transfer Communicator::AllToAll(std::vector<at::Tensor> receive, std::vector<at::Tensor> send,
                                at::ScalarType dtype) {
  for (const auto* tensors : {&receive, &send}) {
    for (const at::Tensor& tensor : *tensors)
      TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == dtype, "an all-to-all of ", dtype,
                  " was given ", tensor.scalar_type());
  }
  return Exchange("all-to-all", std::move(receive), std::move(send), backend_ == host_);
}

Transfer Communicator::AllToAll(std::vector<at::Tensor> receive, std::vector<at::Tensor> send) {
  for (auto* tensors : {&receive, &send}) {
    tensors->at(rank_) = at::Tensor();
    for (at::Tensor& tensor : *tensors) {
      if (tensor.defined()) tensor = BytesOf(tensor);
    }
  }
  return AllToAll(std::move(receive), std::move(send), at::kByte);
}

Transfer Communicator::AllToAllOnHost(std::vector<at::Tensor> receive,
                                      std::vector<at::Tensor> send) {
  return Exchange("all-to-all", std::move(receive), std::move(send), /*is_on_host=*/true);
}

Transfer Communicator::Exchange(const char* kind, std::vector<at::Tensor> receive,
                                std::vector<at::Tensor> send, bool is_on_host) {
  if (size_ == 1) return {};
  receive.at(rank_) = send.at(rank_) = at::Tensor();
  // Gloo's collectives copy through staging buffers, while point-to-point messages go straight to
  // their destination.
  if (is_on_host) return Start(kind, [&] { return messenger_->Exchange(receive, send); });
  const at::Tensor nothing = at::empty({0}, at::TensorOptions(at::kByte).device(device_));
  for (auto* tensors : {&receive, &send}) {
    for (at::Tensor& tensor : *tensors) {
      // Both ends must order the elements alike in memory.
      TORCH_CHECK(!tensor.defined() || tensor.is_contiguous(),
                  "a transfer needs a contiguous tensor");
      tensor = tensor.defined() ? BytesOf(tensor) : nothing;
    }
  }
  return Start(kind, [&] { return Waiter(backend_->alltoall(receive, send)); });
}

Transfer Communicator::Broadcast(const at::Tensor& values, int root) {
  std::vector<at::Tensor> receive(size_);
  receive.at(root) = values;
  return Exchange("broadcast", receive, std::vector(size_, rank_ == root ? values : at::Tensor()),
                  IsOnHost(values));
}

Transfer Communicator::AllGather(const at::Tensor& whole) {
  if (size_ == 1) return {};
  const at::Tensor blocks = whole.view({size_, whole.numel() / size_});
  if (IsOnHost(whole))
    return Exchange("all-gather", blocks.unbind(), std::vector(size_, blocks[rank_]),
                    /*is_on_host=*/true);
  at::Tensor output = BytesOf(whole);
  at::Tensor input = BytesOf(blocks[rank_]);
  return Start("all-gather", [&] { return Waiter(backend_->_allgather_base(output, input)); });
}

Transfer Communicator::AllReduce(const at::Tensor& values) { return Sum(values, IsOnHost(values)); }

Transfer Communicator::Sum(const at::Tensor& values, bool is_on_host) {
  if (size_ == 1) return {};
  if (is_on_host && values.scalar_type() == at::kLong && size_ <= kMostToSumDirectly) {
    const at::Tensor terms = at::stack(std::vector(size_, values));
    Transfer gathering =
        Exchange("all-reduce", terms.unbind(), std::vector(size_, terms[rank_]), is_on_host);
    return Transfer([=]() mutable {
      gathering.Wait();
      values.copy_(terms.sum(0));
    });
  }
  std::vector<at::Tensor> tensors = {values};
  c10d::Backend& backend = is_on_host ? *host_ : *backend_;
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
  Sum(at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong), /*is_on_host=*/true).Wait();
}

at::Tensor Communicator::ToHost(const at::Tensor& values) {
  if (values.is_cpu()) return values;
  const TimedScope wait(kWaiting, "wait for the device");
  return values.cpu();
}

}  // namespace lockstep
