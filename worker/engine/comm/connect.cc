#include "worker/engine/comm/connect.h"

#include <chrono>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "worker/engine/comm/backends.h"

namespace lockstep {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;

// Presents SharedKeys as the store through which LibTorch's backends connect.
class KeysStore final : public c10d::Store {
 public:
  explicit KeysStore(SharedKeys keys) : keys_(std::move(keys)) {}

  c10::intrusive_ptr<c10d::Store> clone() override {
    const auto copy = c10::make_intrusive<KeysStore>(keys_);
    copy->setTimeout(timeout_);
    return copy;
  }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    keys_.set(key, {value.begin(), value.end()});
  }

  std::vector<uint8_t> get(const std::string& key) override {
    const std::string value = Await(key, timeout_);
    return {value.begin(), value.end()};
  }

  int64_t add(const std::string& key, int64_t value) override { return keys_.add(key, value); }

  // NCCL's monitor calls this every second for as long as the group lives, so it should not wait.
  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(keys, [&](const auto& key) {
      return keys_.has ? keys_.has(key) : keys_.get(key).has_value();
    });
  }

  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }

  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    for (const std::string& key : keys) Await(key, timeout);
  }

  // Neither Gloo nor NCCL calls these two methods.
  bool deleteKey(const std::string& /*key*/) override { TORCH_CHECK(false, "keys are kept"); }
  int64_t getNumKeys() override { TORCH_CHECK(false, "keys are not counted"); }

 private:
  std::string Await(const std::string& key, std::chrono::milliseconds timeout) const {
    const auto limit = std::chrono::steady_clock::now() + timeout;
    while (true) {
      if (std::optional<std::string> value = keys_.get(key)) return *value;
      TORCH_CHECK(std::chrono::steady_clock::now() < limit, "no rank has set the key ", key);
    }
  }

  SharedKeys keys_;
};

std::shared_ptr<c10d::Backend> MakeGloo(const Store& store, int rank, int size,
                                        const std::string& address,
                                        std::chrono::milliseconds timeout) {
  const auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
  return Shared(c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options));
}

Connector Connect(const Store& store, c10::Device device, const std::string& address,
                  WaitOptions waits) {
  store->setTimeout(waits.timeout);
  return [=](const std::string& name, int rank, int size) {
    try {
      const auto keys = [&](const std::string& prefix) -> Store {
        return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
      };
      const BackendMaker make = BackendMakerOf(device.type());
      TORCH_CHECK(make != nullptr || device.is_cpu(), "this build has no backend for ", device);
      const auto gloo = MakeGloo(keys(name), rank, size, address, waits.timeout);
      const Backends backends = make == nullptr
                                    ? Backends{gloo, gloo}
                                    : make(gloo, keys(name + " on GPUs"), device, waits.timeout);
      return Communicator(backends.device, backends.host, device, name, waits.activity);
    } catch (const c10::Error& error) {
      throw CommunicationError(error.what_without_backtrace());
    } catch (const std::exception& error) {
      throw CommunicationError(error.what());
    }
  };
}

}  // namespace

Connector ConnectThroughFile(const std::string& file, int ranks, c10::Device device,
                             const std::string& address, WaitOptions waits) {
  return Connect(c10::make_intrusive<c10d::FileStore>(file, ranks), device, address, waits);
}

Connector ConnectThroughKeys(SharedKeys keys, c10::Device device, const std::string& address,
                             WaitOptions waits) {
  return Connect(c10::make_intrusive<KeysStore>(std::move(keys)), device, address, waits);
}

}  // namespace lockstep
