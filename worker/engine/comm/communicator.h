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

// A transfer that is under way. The caller must not write its inputs or touch its outputs until
// Wait returns.
class [[nodiscard]] Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::function<void()> wait) : wait_(std::move(wait)) {}

  // Blocks until the transfer is done; a second call does nothing. On a GPU, where transfers have a
  // stream of their own, the compute stream waits and the host goes on.
  void Wait();

 private:
  std::function<void()> wait_;
};

// The collectives of one group of ranks, over Gloo or NCCL. All members must start the same
// collectives in the same order, and tensors must be contiguous unless a method says otherwise.
// Failures throw CommunicationError.
class Communicator {
 public:
  // Makes a group whose only member is the caller.
  Communicator() = default;
  // `host` is a Gloo backend, for values that the host reads. `backend` carries the tensors on
  // `device`. It is either `host` itself, or a backend that is used as NCCL requires. `activity`,
  // which may be null, is told of each wait, with `name` as the group's name.
  Communicator(std::shared_ptr<c10d::Backend> backend, std::shared_ptr<c10d::Backend> host,
               at::Device device, std::string name, Activity* activity);

  int rank() const { return rank_; }
  int size() const { return size_; }
  // The number of collectives that this member has started.
  int64_t collectives() const { return collectives_; }
  // For each member, a number that identifies its host. Empty if the hosts are not known.
  const std::vector<int>& hosts() const { return hosts_; }
  void set_hosts(std::vector<int> hosts) { hosts_ = std::move(hosts); }

  // Sends `send[i]` to member i, and fills `receive[i]` from it. An undefined tensor stands for no
  // message, and the caller's own entries are ignored. The tensors may have any dtypes and memory
  // formats, provided that they are dense. Each travels as the bytes in its memory, so the two ends
  // of a message must agree in dtype and strides.
  Transfer AllToAll(std::vector<at::Tensor> receive, std::vector<at::Tensor> send);
  // An all-to-all of contiguous tensors, which throws unless all of them have the given dtype.
  Transfer AllToAll(std::vector<at::Tensor> receive, std::vector<at::Tensor> send,
                    at::ScalarType dtype);
  // An all-to-all of CPU tensors that the host reads. It never waits for a GPU.
  Transfer AllToAllOnHost(std::vector<at::Tensor> receive, std::vector<at::Tensor> send);

  // Gives all members the values that `root` has.
  Transfer Broadcast(const at::Tensor& values, int root);

  // All-gathers in place. `whole` is 1-D and has a block of equal size for each member. The caller
  // provides its own block, and receives the others.
  Transfer AllGather(const at::Tensor& whole);

  // These two collectives add in an order that depends on the backend and the group, so the bits of
  // a floating-point result change with the mesh.
  Transfer AllReduce(const at::Tensor& values);
  Transfer ReduceScatter(const at::Tensor& block, const at::Tensor& whole);

  // Replaces `numbers` with their sums over all members, modulo 2^64, and blocks until that is
  // done. It never waits for a GPU.
  void SumIntegers(std::span<int64_t> numbers);

  // Returns `values` in the host's memory. For a GPU tensor the host blocks until the work that it
  // has queued is done, and that time is accounted as waiting.
  static at::Tensor ToHost(const at::Tensor& values);

 private:
  // The name of the collective that was started last, for profiles and reports of a stall.
  std::string Label(const char* kind) const;
  // Starts a collective by calling `launch`, which returns a function that waits for its end.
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
