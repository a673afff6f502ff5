#include "worker/engine/comm/messenger.h"

#include <ATen/ops/from_blob.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "worker/engine/comm/mailbox.h"

namespace lockstep {
namespace {

// A file's device and inode, or zeros if it cannot be found.
using FileIdentity = std::array<uint64_t, 2>;

FileIdentity IdentityOf(const char* path) {
  struct stat facts = {};
  return stat(path, &facts) == 0 ? FileIdentity{facts.st_dev, facts.st_ino} : FileIdentity{};
}

// Identifies a host by its boot id and namespaces. Processes in different network or process
// namespaces count as being on different hosts.
struct HostIdentity {
  static HostIdentity Own() {
    HostIdentity host;
    std::ifstream("/proc/sys/kernel/random/boot_id").read(host.boot.data(), host.boot.size());
    host.processes = IdentityOf("/proc/self/ns/pid");
    host.network = IdentityOf("/proc/self/ns/net");
    return host;
  }

  bool operator==(const HostIdentity&) const = default;

  std::array<char, 40> boot = {};
  FileIdentity processes = {};
  FileIdentity network = {};
};

// What a member tells the others about itself. Its file in memory has room for a mailbox to each
// member of higher rank.
struct MemberInfo {
  HostIdentity host = HostIdentity::Own();
  std::array<char, 64> path = {};
  FileIdentity file = {};
};

// Sends each member its element of `outgoing`, and returns the element that each has sent.
template <typename Plain>
std::vector<Plain> ExchangeValues(Messenger& messenger, std::vector<Plain> outgoing) {
  std::vector<Plain> incoming = outgoing;
  const auto rows = [](std::vector<Plain>& all) {
    return at::from_blob(all.data(), {std::ssize(all), sizeof(Plain)}, at::kByte).unbind();
  };
  messenger.Exchange(rows(incoming), rows(outgoing))();
  return incoming;
}

}  // namespace

Messenger::Messenger(std::shared_ptr<c10d::Backend> gloo)
    : gloo_(std::move(gloo)), mailboxes_(gloo_->getSize()) {}

void Messenger::OpenMailboxes() {
  // Under the Yama security module, the worker's other ranks may access this process's memory only
  // if it names their common parent.
  prctl(PR_SET_PTRACER, getppid());
  const int rank = gloo_->getRank();
  const int size = gloo_->getSize();
  const absl::StatusOr<File> own_file = File::InMemory("");
  TORCH_CHECK(own_file.ok(), own_file.status().message());
  TORCH_CHECK(ftruncate(own_file->descriptor(), size * Mailbox::kBytes) == 0,
              "cannot make a file in memory");
  MemberInfo own;
  own_file->Alias().string().copy(own.path.data(), own.path.size() - 1);
  own.file = IdentityOf(own.path.data());
  const std::vector<MemberInfo> members = ExchangeValues(*this, std::vector(size, own));

  std::vector<std::shared_ptr<Mailbox>> mailboxes(size);
  for (int member = 0; member < size; ++member) {
    const MemberInfo& owner = members[std::min(rank, member)];
    if (member == rank || members[member].host != own.host ||
        IdentityOf(owner.path.data()) != owner.file)
      continue;
    if (const absl::StatusOr<File> file = File::Open(owner.path.data(), O_RDWR); file.ok()) {
      mailboxes[member] =
          std::make_shared<Mailbox>(*file, std::max(rank, member) * Mailbox::kBytes,
                                    rank < member ? 0 : 1, gloo_->getBackendOptions()->timeout);
    }
  }
  const auto keep_where_both = [&](const auto& holds) {
    std::vector<int> here(size);
    for (int i = 0; i < size; ++i) here[i] = mailboxes[i] != nullptr && holds(*mailboxes[i]);
    const std::vector<int> there = ExchangeValues(*this, here);
    for (int i = 0; i < size; ++i) {
      if (here[i] == 0 || there[i] == 0) mailboxes[i] = nullptr;
    }
  };
  keep_where_both([](const Mailbox& /*exists*/) { return true; });
  keep_where_both([](const Mailbox& mailbox) { return mailbox.CanAccessPeer(); });
  mailboxes_ = std::move(mailboxes);
}

std::function<void()> Messenger::Exchange(const std::vector<at::Tensor>& receive,
                                          const std::vector<at::Tensor>& send) {
  const int tag = exchanges_ = (exchanges_ + 1) % (1 << 30);
  const int size = gloo_->getSize();
  std::vector<std::function<void()>> waits;
  const auto start = [&](int member, bool is_outgoing) {
    std::vector<at::Tensor> values = {(is_outgoing ? send : receive).at(member)};
    if (!values[0].defined() || values[0].numel() == 0) return;
    if (Mailbox* mailbox = mailboxes_[member].get()) {
      waits.push_back(is_outgoing ? mailbox->Send(values[0]) : mailbox->Receive(values[0]));
    } else {
      const auto work =
          is_outgoing ? gloo_->send(values, member, tag) : gloo_->recv(values, member, tag);
      waits.emplace_back([work] { work->wait(); });
    }
  };
  // Receives are waited for first, so that members that wait at the same time share the copying.
  for (int distance = 1; distance < size; ++distance)
    start((gloo_->getRank() + size - distance) % size, /*is_outgoing=*/false);
  for (int distance = 1; distance < size; ++distance)
    start((gloo_->getRank() + distance) % size, /*is_outgoing=*/true);
  return [waits] {
    for (const auto& wait : waits) wait();
  };
}

}  // namespace lockstep
