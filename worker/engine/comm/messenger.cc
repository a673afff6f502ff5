#include "worker/engine/comm/messenger.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <future>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace lockstep {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

// Below it, the receipt and the thread cost more than the copy that they save.
constexpr size_t kLeastBytesToRead = 128 << 10;

// What a member tells the others. Whoever finds it at `address` of `process` can read its memory.
struct Card {
  // A process id means the same to two members only if these agree.
  std::array<char, 40> boot = {};
  uint64_t id_space = 0;
  int64_t process = getpid();
  int64_t address = 0;
  uint64_t nonce = std::random_device()();

  bool operator==(const Card&) const = default;
};

bool Read(int64_t process, int64_t address, void* target, size_t bytes) {
  // A call moves at most 2 GiB.
  for (size_t done = 0; done < bytes;) {
    const iovec here = {static_cast<char*>(target) + done, bytes - done};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is another process's.
    const iovec there = {reinterpret_cast<void*>(address + done), bytes - done};
    const ssize_t moved = process_vm_readv(static_cast<pid_t>(process), &here, 1, &there, 1, 0);
    if (moved <= 0) return false;
    done += moved;
  }
  return true;
}

Work Send(c10d::Backend& gloo, const at::Tensor& values, int target, int tag) {
  std::vector<at::Tensor> tensors = {values};
  return gloo.send(tensors, target, tag);
}

Work Receive(c10d::Backend& gloo, const at::Tensor& values, int source, int tag) {
  std::vector<at::Tensor> tensors = {values};
  return gloo.recv(tensors, source, tag);
}

struct Pickup {
  int member;
  int process;
  at::Tensor target;
  at::Tensor address = at::empty({1}, at::kLong);
  Work notice = {};
};

// On a thread of its own, so that no sender has to wait until the receiver does. Nothing joins it,
// as a rank that fails must not wait for the others.
std::shared_future<void> PickUp(std::shared_ptr<c10d::Backend> gloo, std::vector<Pickup> pickups,
                                int receipt_tag) {
  std::packaged_task<void()> task(
      [=, gloo = std::move(gloo), pickups = std::move(pickups)]() mutable {
        // These go before the future is ready.
        const auto group = std::move(gloo);
        for (const Pickup& pickup : std::exchange(pickups, {})) {
          pickup.notice->wait();
          TORCH_CHECK(Read(pickup.process, *pickup.address.const_data_ptr<int64_t>(),
                           pickup.target.data_ptr(), pickup.target.nbytes()),
                      "cannot read a message from process ", pickup.process, ": ",
                      std::strerror(errno));
          Send(*group, pickup.address, pickup.member, receipt_tag)->wait();
        }
      });
  std::shared_future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

}  // namespace

Messenger::Messenger(std::shared_ptr<c10d::Backend> gloo)
    : gloo_(std::move(gloo)), sources_(gloo_->getSize()), readers_(gloo_->getSize()) {}

void Messenger::MeetNeighbours() {
  // Under Yama, only this lets the other ranks of the same worker read.
  prctl(PR_SET_PTRACER, getppid());
  Card own;
  std::ifstream("/proc/sys/kernel/random/boot_id").read(own.boot.data(), own.boot.size());
  if (struct stat space = {}; stat("/proc/self/ns/pid", &space) == 0) own.id_space = space.st_ino;
  own.address = reinterpret_cast<int64_t>(&own);

  const int64_t size = gloo_->getSize();
  std::vector<Card> cards(size);
  Exchange(at::from_blob(cards.data(), {size, sizeof(Card)}, at::kByte).unbind(),
           std::vector(size, at::from_blob(&own, {sizeof(Card)}, at::kByte)))();
  std::vector<int> sources(size);
  for (int member = 0; member < size; ++member) {
    const Card& card = cards[member];
    if (Card found; member != gloo_->getRank() && card.boot == own.boot &&
                    card.id_space == own.id_space &&
                    Read(card.process, card.address, &found, sizeof(Card)) && found == card)
      sources[member] = static_cast<int>(card.process);
  }
  std::vector<int> answers(size);
  const auto rows = [&](std::vector<int>& all) {
    return at::from_blob(all.data(), {size, 1}, at::kInt).unbind();
  };
  Exchange(rows(answers), rows(sources))();
  sources_ = sources;
  readers_.assign(answers.begin(), answers.end());
}

std::function<void()> Messenger::Exchange(const std::vector<at::Tensor>& receive,
                                          const std::vector<at::Tensor>& send) {
  exchanges_ = (exchanges_ + 1) % (1 << 29);
  const int tag = 2 * exchanges_;
  const int receipt_tag = tag + 1;
  const int rank = gloo_->getRank();
  const int size = gloo_->getSize();
  const auto bytes = [](const at::Tensor& values) {
    return values.defined() ? values.nbytes() : 0;
  };
  std::vector<Work> works;
  std::vector<Pickup> pickups;
  for (int distance = 1; distance < size; ++distance) {
    const int source = (rank + size - distance) % size;
    const at::Tensor& in = receive.at(source);
    if (sources_[source] != 0 && bytes(in) >= kLeastBytesToRead) {
      TORCH_CHECK(in.is_contiguous(), "a message must be contiguous");
      Pickup& pickup = pickups.emplace_back(Pickup{source, sources_[source], in});
      pickup.notice = Receive(*gloo_, pickup.address, source, tag);
    } else if (bytes(in) > 0) {
      works.push_back(Receive(*gloo_, in, source, tag));
    }

    const int target = (rank + distance) % size;
    const at::Tensor& out = send.at(target);
    if (readers_[target] && bytes(out) >= kLeastBytesToRead) {
      TORCH_CHECK(out.is_contiguous(), "a message must be contiguous");
      const auto address = reinterpret_cast<int64_t>(out.const_data_ptr());
      works.push_back(Receive(*gloo_, at::empty({1}, at::kLong), target, receipt_tag));
      works.push_back(Send(*gloo_, at::full({1}, address, at::kLong), target, tag));
    } else if (bytes(out) > 0) {
      works.push_back(Send(*gloo_, out, target, tag));
    }
  }
  std::shared_future<void> picked;
  if (!pickups.empty()) picked = PickUp(gloo_, std::move(pickups), receipt_tag);
  // It keeps what is sent alive.
  return [works, picked, send] {
    for (const Work& work : works) work->wait();
    if (picked.valid()) picked.get();
  };
}

}  // namespace lockstep
