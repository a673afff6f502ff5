#pragma once

#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "client/connection.h"

namespace lockstep {

// Keeps stored files from being removed while this process reads them. Give its id to the call that
// names the files. It is renewed in the background, so it runs out soon if the process dies or
// stalls, and it ends with this object.
class Hold {
 public:
  // `connection` must outlive the hold.
  explicit Hold(Connection& connection);
  ~Hold() { end_.Notify(); }

  const std::string& id() const { return id_; }

 private:
  const std::string id_;
  absl::Notification end_;
  std::jthread renewer_;
};

}  // namespace lockstep
