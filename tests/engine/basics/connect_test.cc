#include "worker/engine/comm/connect.h"

#include <map>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "gtest/gtest.h"
#include "worker/engine/comm/backends.h"

namespace lockstep {
namespace {

// NCCL's monitor looks for a key every second, and each wait for one holds a coordinator's thread.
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

}  // namespace
}  // namespace lockstep
