#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace c10d {
class Backend;
}  // namespace c10d

namespace lockstep {

class Activity;
class Messenger;

// Another rank died or did not answer in time.
class CommunicationError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A transfer that is under way. Its tensors must be left alone until Wait returns.
class [[nodiscard]] Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::function<void()> wait) : wait_(std::move(wait)) {}

  // On a GPU, where transfers have a stream of their own, only the compute stream waits.
  void Wait();

 private:
  std::function<void()> wait_;
};

// The collectives of one group of ranks, over Gloo or NCCL. All members must start the same
// collectives in the same order, on contiguous tensors. Failures throw CommunicationError.
class Communicator {
 public:
  // A group of one.
  Communicator() = default;
  // `host` is Gloo, for what the host reads. `backend` carries the tensors on `device`: it is
  // `host` itself, or else is used by NCCL's rules. `activity`, which may be null, is told of each
  // wait, in the group called `name`.
  Communicator(std::shared_ptr<c10d::Backend> backend, std::shared_ptr<c10d::Backend> host,
               at::Device device, std::string name, Activity* activity);

  int rank() const { return rank_; }
  int size() const { return size_; }
  // How many it has started.
  int64_t collectives() const { return collectives_; }
  // A number for each member's host. Empty if that is not known.
  const std::vector<int>& hosts() const { return hosts_; }
  void set_hosts(std::vector<int> hosts) { hosts_ = std::move(hosts); }

  // Sends `send[i]` to member i, and fills `receive[i]` from it. An undefined tensor stands for no
  // message, and the caller's own entries are ignored. All tensors have the given dtype.
  Transfer AllToAll(std::vector<at::Tensor> receive, std::vector<at::Tensor> send,
                    at::ScalarType dtype);
  // The same for tensors that the host reads. It does not wait for a GPU.
  Transfer AllToAllOnHost(std::vector<at::Tensor> receive, std::vector<at::Tensor> send);

  // Gives all members the values that `root` has.
  Transfer Broadcast(const at::Tensor& values, int root);

  // `whole` is 1-D, with an equal block for each member; the caller's block fills the others'.
  Transfer AllGather(const at::Tensor& whole);

  // These two add in an order that depends on the backend and the group.
  Transfer AllReduce(const at::Tensor& values);
  Transfer ReduceScatter(const at::Tensor& block, const at::Tensor& whole);

  // Adds up the members' numbers, modulo 2^64, and blocks until that is done. It does not wait for
  // a GPU.
  void SumIntegers(std::span<int64_t> numbers);

  // On a GPU, this is where the host waits for all that it has queued.
  static at::Tensor ToHost(const at::Tensor& values);

 private:
  // Of the last collective that was started.
  std::string Label(const char* kind) const;
  // `launch` gives a function that waits.
  template <typename Launch>
  Transfer Start(const char* kind, Launch launch);
  // Sends and receives as AllToAll does, for a collective of any `kind`.
  Transfer Exchange(const char* kind, std::vector<at::Tensor> receive, std::vector<at::Tensor> send,
                    bool is_on_host);
  Transfer Sum(const at::Tensor& values, bool is_on_host);
  bool IsOnHost(const at::Tensor& values) const {
    return backend_ == host_ || values.device() != device_;
  }

  std::shared_ptr<c10d::Backend> backend_;
  std::shared_ptr<c10d::Backend> host_;
  std::shared_ptr<Messenger> messenger_;
  at::Device device_ = at::kCPU;
  std::string name_;
  Activity* activity_ = nullptr;
  int rank_ = 0;
  int size_ = 1;
  int64_t collectives_ = 0;
  std::vector<int> hosts_;
};

}  // namespace lockstep
