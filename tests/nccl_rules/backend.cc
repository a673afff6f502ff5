// Linking this file makes CPU ranks take the engine's code paths for NCCL, while Gloo moves real
// values. The backend does the least convenient thing that NCCL's rules allow:
//
//   - Messages have no tags, and a send blocks until it is received.
//   - Tensors must be dense, and of a dtype that NCCL has.
//   - A rank's transfers run one at a time in the order of their start, across all its groups, and
//     only once it waits. Their outputs hold NaNs until then, and their inputs are read only then.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <cstring>
#include <deque>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "worker/engine/comm/backends.h"

namespace lockstep {
namespace {

using Tensors = std::vector<at::Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;
using Gloo = std::shared_ptr<c10d::Backend>;

constexpr int kPoison = 0xFF;

// The rank's transfers that have not run yet. They are thread-local because tests run ranks as
// threads.
thread_local std::deque<std::function<void()>> queued;
thread_local int64_t finished = 0;

void RunUpTo(int64_t count) {
  for (; finished < count; ++finished) {
    const std::function<void()> transfer = std::move(queued.front());
    queued.pop_front();
    transfer();
  }
}

class Deferred final : public c10d::Work {
 public:
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    RunUpTo(place_);
    return true;
  }

 private:
  int64_t place_ = finished + std::ssize(queued);
};

void CheckFit(const Tensors& tensors) {
  static const std::set kTypes = {at::kBool, at::kByte,     at::kChar,  at::kInt,   at::kLong,
                                  at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.defined() && tensor.is_non_overlapping_and_dense(),
                "NCCL takes only dense tensors");
    TORCH_CHECK(kTypes.contains(tensor.scalar_type()), "NCCL has no ", tensor.scalar_type());
  }
}

Work Defer(const Tensors& inputs, const Tensors& outputs, std::function<void()> transfer) {
  CheckFit(inputs);
  CheckFit(outputs);
  for (const at::Tensor& output : outputs)
    std::fill_n(static_cast<uint8_t*>(output.data_ptr()), output.nbytes(), kPoison);
  queued.emplace_back([outputs, transfer = std::move(transfer)] {
    for (const at::Tensor& output : outputs) {
      const std::span bytes(static_cast<const uint8_t*>(output.const_data_ptr()), output.nbytes());
      TORCH_CHECK(std::ranges::count(bytes, kPoison) == std::ssize(bytes),
                  "something wrote to the output of a transfer that was under way");
    }
    const c10::NoGradGuard no_history;
    transfer();
  });
  return c10::make_intrusive<Deferred>();
}

class StrictBackend final : public c10d::Backend {
 public:
  explicit StrictBackend(Gloo gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  Work alltoall(Tensors& outputs, Tensors& inputs,
                const c10d::AllToAllOptions& /*options*/) override {
    return Defer(inputs, outputs, [=, this] { Swap(outputs, inputs); });
  }

  Work _allgather_base(at::Tensor& whole, at::Tensor& block,
                       const c10d::AllgatherOptions& /*options*/) override {
    TORCH_CHECK(whole.numel() == size_ * block.numel() && whole.dtype() == block.dtype(),
                "the blocks do not make the whole");
    const Tensors blocks = whole.view({size_, block.numel()}).unbind();
    Tensors others = blocks;
    if (blocks[rank_].const_data_ptr() == block.const_data_ptr())
      others.erase(others.begin() + rank_);
    return Defer({block}, others, [=, this] { Swap(blocks, Tensors(size_, block)); });
  }

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& /*options*/) override {
    return Defer(
        tensors, tensors,
        [this, sum = tensors.at(0), terms = Tensors{tensors[0].detach().clone()}]() mutable {
          gloo_->allreduce(terms)->wait();
          sum.copy_(terms[0]);
        });
  }

  Work _reduce_scatter_base(at::Tensor& block, at::Tensor& whole,
                            const c10d::ReduceScatterOptions& /*options*/) override {
    return Defer({whole}, {block},
                 [=, this]() mutable { gloo_->_reduce_scatter_base(block, whole)->wait(); });
  }

 private:
  // Exchanges the messages after checking their sizes. As in NCCL, even an empty message must be
  // matched by its peer.
  void Swap(const Tensors& outputs, const Tensors& inputs) const {
    const at::Tensor announced = at::empty({size_}, at::kLong);
    Tensors sizes;
    for (const at::Tensor& input : inputs)
      sizes.push_back(at::full({}, static_cast<int64_t>(input.nbytes()), at::kLong));
    Pass(announced.unbind(), sizes);
    for (int member = 0; member < size_; ++member) {
      TORCH_CHECK(std::cmp_equal(announced[member].item<int64_t>(), outputs[member].nbytes()),
                  "member ", member, " sends ", announced[member].item<int64_t>(), " bytes where ",
                  outputs[member].nbytes(), " are awaited");
    }
    Pass(outputs, inputs);
  }

  void Pass(const Tensors& outputs, const Tensors& inputs) const {
    std::vector<Work> works;
    for (int member = 0; member < size_; ++member) {
      Tensors output = {outputs.at(member)};
      Tensors input = {inputs.at(member)};
      if (member == rank_) {
        if (input[0].numel() > 0)
          std::memmove(output[0].data_ptr(), input[0].const_data_ptr(), input[0].nbytes());
        continue;
      }
      if (output[0].numel() > 0) works.push_back(gloo_->recv(output, member, /*tag=*/0));
      if (input[0].numel() > 0) works.push_back(gloo_->send(input, member, /*tag=*/0));
    }
    for (const Work& work : works) work->wait();
  }

  Gloo gloo_;
};

// The host's backend. A real GPU goes on with its transfers while its host waits for another host,
// so each call here first runs the transfers that are queued.
class HostBackend final : public c10d::Backend {
 public:
  explicit HostBackend(Gloo gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  Work send(Tensors& tensors, int member, int tag) override {
    return Idle().send(tensors, member, tag);
  }
  Work recv(Tensors& tensors, int member, int tag) override {
    return Idle().recv(tensors, member, tag);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return Idle().allreduce(tensors, options);
  }

 private:
  c10d::Backend& Idle() const {
    RunUpTo(finished + std::ssize(queued));
    return *gloo_;
  }

  Gloo gloo_;
};

Backends MakeStrict(const Gloo& gloo, const c10::intrusive_ptr<c10d::Store>& /*store*/,
                    c10::Device /*device*/, std::chrono::milliseconds /*timeout*/) {
  return {Shared(c10::make_intrusive<StrictBackend>(gloo)),
          Shared(c10::make_intrusive<HostBackend>(gloo))};
}

[[maybe_unused]] const BackendMaker kInstalled = BackendMakerOf(c10::kCPU) = MakeStrict;

}  // namespace
}  // namespace lockstep
