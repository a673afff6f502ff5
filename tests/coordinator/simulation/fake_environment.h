#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "coordinator/cluster/environment.h"

namespace lockstep::simulation {

// The coordinator's files, in memory. The coordinator may crash just before or after any change.
class FakeEnvironment final : public ClusterEnvironment {
 public:
  // Is called before and after each change. Once it returns true, changes have no effect.
  std::function<bool()> has_crashed;
  // Stands for other threads, which may use the cluster whenever it lets go of its lock.
  std::function<void()> while_unlocked;
  // The steps for which each open attempt has shards.
  std::map<std::string, std::set<int>> open;
  // Whether each sealed folder is damaged.
  std::map<std::string, bool> sealed;

  std::string NewId() override { return absl::StrCat(absl::Hex(++ids_, absl::kZeroPad16)); }

  void WithoutLock(absl::FunctionRef<void()> work) override {
    while_unlocked();
    work();
    while_unlocked();
  }

  std::string SharedFolder(const std::string&) override { return ""; }

  absl::Status OpenAttempt(const std::string& id) override {
    Change([&] { open[id]; });
    return absl::OkStatus();
  }

  void CloseAttempt(const std::string& id) override {
    Change([&] { open.erase(id); });
  }

  absl::StatusOr<std::string> Seal(const std::string& id, const v1::Checkpoint& saved) override {
    const std::string folder = absl::StrCat(id, ".", saved.step());
    Change([&] {
      if (open.contains(id) && open[id].erase(saved.step()) > 0) sealed.try_emplace(folder);
    });
    if (sealed.contains(folder)) return folder;
    return absl::NotFoundError("the shards are missing");
  }

  void EraseSealed(const std::string& folder) override {
    Change([&] { sealed.erase(folder); });
  }

 private:
  void Change(const std::function<void()>& change) const {
    if (has_crashed()) return;
    change();
    has_crashed();
  }

  uint64_t ids_ = 0;
};

}  // namespace lockstep::simulation
