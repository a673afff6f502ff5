#include "worker/engine/comm/connect.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros_like.h>

#include <barrier>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/cleanup/cleanup.h"
#include "gtest/gtest.h"
#include "tests/engine/basics/test_files.h"
#include "worker/engine/comm/backends.h"

namespace lockstep {
namespace {

// NCCL's monitor looks for a key every second, and a wait would hold a coordinator's thread.
TEST(ConnectTest, ABackendThatLooksForAKeyDoesNotWaitForIt) {
  std::map<std::string, std::string> values;
  int looks = 0;
  const SharedKeys keys = {
      .set = [&](const std::string& key, const std::string& value) { values[key] = value; },
      .get = [&](const std::string& key) { return values.at(key); },
      .add = nullptr,
      .has =
          [&](const std::string& key) {
            ++looks;
            return values.contains(key);
          }};
  const absl::Cleanup restore = [before = BackendMakerOf(c10::kCUDA)] {
    BackendMakerOf(c10::kCUDA) = before;
  };
  BackendMakerOf(c10::kCUDA) = [](const std::shared_ptr<c10d::Backend>& gloo,
                                  const c10::intrusive_ptr<c10d::Store>& store, c10::Device,
                                  std::chrono::milliseconds) {
    EXPECT_FALSE(store->check({"dump"}));
    store->set("dump", "now");
    EXPECT_TRUE(store->check({"dump"}));
    return Backends{gloo, gloo};
  };
  ConnectThroughKeys(keys, c10::kCUDA, "127.0.0.1")("alone", 0, 1);
  EXPECT_GE(looks, 2);
}

TEST(CommunicatorTest, OneAllToAllCarriesDifferentDtypesAndMemoryFormats) {
  const auto message_to = [](int to, int from) {
    const at::Tensor values = at::arange(24).add(100 * from).view({1, 2, 3, 4});
    if (to == 0) return values.to(at::kShort);
    if (to == 1) return values.to(at::kFloat).contiguous(at::MemoryFormat::ChannelsLast);
    return values.sum().to(at::kDouble).requires_grad_();
  };
  constexpr int kRanks = 3;
  const Path file = NewTestPath();
  std::barrier done(kRanks);
  const auto run = [&](int rank) {
    Communicator group =
        ConnectThroughFile(file, kRanks, at::kCPU, "127.0.0.1",
                           {.timeout = std::chrono::seconds(30)})("all", rank, kRanks);
    std::vector<at::Tensor> send;
    std::vector<at::Tensor> receive;
    for (int member = 0; member < kRanks; ++member) {
      send.push_back(message_to(member, rank));
      receive.push_back(at::zeros_like(message_to(rank, member)));
    }
    group.AllToAll(receive, send).Wait();
    for (int member = 0; member < kRanks; ++member)
      EXPECT_EQ(receive[member].equal(message_to(rank, member)), member != rank) << rank << member;
    EXPECT_THROW(group.AllToAll(receive, send, at::kShort).Wait(), c10::Error);
    done.arrive_and_wait();
  };
  const std::jthread second(run, 1);
  const std::jthread third(run, 2);
  run(0);
}

}  // namespace
}  // namespace lockstep
