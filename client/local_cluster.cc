#include "client/local_cluster.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr absl::Duration kStartLimit = absl::Seconds(120);
constexpr absl::Duration kStopLimit = absl::Seconds(20);
constexpr absl::Duration kPollPeriod = absl::Milliseconds(5);
// The daemons inherit the coordinator's folder under this number.
constexpr int kInheritedFolder = 3;

// Reaches the socket through a descriptor of its folder. A socket's path may have at most 108
// bytes, and the state folder's may be longer.
std::string SocketPath(int folder) { return absl::StrCat("/proc/self/fd/", folder, "/socket"); }

bool Accepts(const std::string& path) {
  const File probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), path);
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return connect(probe.descriptor(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
}

// Polls `is_ready`. If the daemon ends first, the error quotes the last entry of its log.
absl::Status AwaitDaemon(std::string_view name, Subprocess& daemon, const File& log,
                         absl::FunctionRef<absl::StatusOr<bool>()> is_ready) {
  for (const absl::Time limit = absl::Now() + kStartLimit; absl::Now() < limit;) {
    ASSIGN_OR_RETURN(const bool ready, is_ready());
    if (ready) return absl::OkStatus();
    if (const std::optional<absl::Status>& end = daemon.Poll()) {
      ASSIGN_OR_RETURN(const std::string said, log.ReadAll(1 << 20));
      const std::string_view text = absl::StripAsciiWhitespace(said);
      const size_t last_entry = text.rfind("] ");
      const std::string message =
          absl::StrCat("the local ", name, " ", end->message(), ": ",
                       last_entry == std::string_view::npos ? text : text.substr(last_entry + 2));
      return daemon.exit_code() == 2 ? BadInput(message) : absl::UnavailableError(message);
    }
    absl::SleepFor(kPollPeriod);
  }
  return absl::UnavailableError(
      absl::StrCat("the local ", name, " did not start in ", absl::FormatDuration(kStartLimit)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Join(const Path& state_dir) {
  std::unique_ptr<LocalCluster> cluster(new LocalCluster);
  cluster->state_dir_ = std::filesystem::absolute(state_dir);
  const Path folder = cluster->state_dir_ / "coordinator";
  RETURN_IF_ERROR(MakeFolder(folder));
  // Whoever can reach the socket can run jobs as this user.
  struct stat facts = {};
  if (stat(folder.c_str(), &facts) != 0 || facts.st_uid != geteuid())
    return BadInput(folder.string(), " belongs to another user; give a --state-dir of your own");
  chmod(folder.c_str(), 0700);
  ASSIGN_OR_RETURN(cluster->folder_, File::Open(folder, O_PATH | O_DIRECTORY));

  ASSIGN_OR_RETURN(const File turn, File::Open(folder / "turn", O_RDWR | O_CREAT));
  RETURN_IF_ERROR(turn.WaitForLock(File::Lock::kExclusive));
  ASSIGN_OR_RETURN(cluster->users_, File::Open(folder / "users", O_RDWR | O_CREAT));
  RETURN_IF_ERROR(cluster->users_.WaitForLock(File::Lock::kShared));
  if (!IsClaimed(folder)) RETURN_IF_ERROR(cluster->StartCoordinator());
  return cluster;
}

LocalCluster::~LocalCluster() {
  const absl::Time limit = absl::Now() + kStopLimit;
  if (worker_) {
    worker_->Signal(SIGINT);
    while (!worker_->Poll() && absl::Now() < limit) absl::SleepFor(kPollPeriod);
    worker_.reset();
    Remove(WorkerFolder());
  }
  users_.TryLock(File::Lock::kNone);
  const auto is_alive = [&] {
    return coordinator_ ? !coordinator_->Poll() : IsClaimed(state_dir_ / "coordinator");
  };
  while (users_.LockOfOthers() != File::Lock::kShared && is_alive() && absl::Now() < limit) {
    absl::SleepFor(kPollPeriod);
  }
  if (coordinator_) coordinator_->Disown();
}

std::string LocalCluster::address() const { return "unix:" + SocketPath(folder_.descriptor()); }

absl::Status LocalCluster::StartCoordinator() {
  const Path folder = state_dir_ / "coordinator";
  // With no other client alive, any worker's folder is a leftover of a client that was killed.
  if (users_.LockOfOthers() == File::Lock::kNone) Remove(state_dir_ / "workers");
  ASSIGN_OR_RETURN(const std::string program, Within("without --coordinator, jobs run on this host",
                                                     SiblingProgram("lockstep-coordinator")));
  ASSIGN_OR_RETURN(const File nothing, File::Open("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(const File log, File::Open(folder / "log", O_RDWR | O_CREAT | O_TRUNC));
  ASSIGN_OR_RETURN(
      Subprocess process,
      Subprocess::Start({.arguments = {program, "--listen", "unix:" + SocketPath(kInheritedFolder),
                                       "--state-dir", folder, "--users-file", folder / "users"},
                         .descriptors = {nothing.descriptor(), log.descriptor(), log.descriptor(),
                                         folder_.descriptor()},
                         .orphan_signal = 0}));
  return AwaitDaemon("coordinator", coordinator_.emplace(std::move(process)), log,
                     [&] { return Accepts(SocketPath(folder_.descriptor())); });
}

absl::Status LocalCluster::StartWorker(int slots, v1::Device device,
                                       std::span<const std::string> data_roots) {
  ASSIGN_OR_RETURN(const std::string program, SiblingProgram("lockstep-worker"));
  ASSIGN_OR_RETURN(const File nothing, File::Open("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(worker_log_, File::InMemory(""));
  worker_name_ = "local-" + RandomHex().substr(0, 8);
  Subprocess::Options options = {
      .arguments = {program, "--coordinator", "unix:" + SocketPath(kInheritedFolder), "--name",
                    worker_name_, "--state-dir", WorkerFolder(), "--cache-dir",
                    state_dir_ / "cache", "--stored-files", state_dir_ / "coordinator" / "files",
                    "--slots", absl::StrCat(slots)},
      .descriptors = {nothing.descriptor(), worker_log_.descriptor(), worker_log_.descriptor(),
                      folder_.descriptor()},
      .orphan_signal = SIGINT};
  for (const std::string& root : data_roots) options.arguments.push_back("--data-root=" + root);
  if (device != v1::DEVICE_UNSPECIFIED) {
    options.arguments.push_back("--device=" + absl::AsciiStrToLower(v1::Device_Name(device)));
  }
  ASSIGN_OR_RETURN(Subprocess process, Subprocess::Start(options));
  worker_.emplace(std::move(process));
  return absl::OkStatus();
}

absl::StatusOr<std::string> LocalCluster::AwaitWorker(Connection& connection) {
  if (!worker_) return absl::FailedPreconditionError("no local worker was started");
  RETURN_IF_ERROR(AwaitDaemon("worker", *worker_, worker_log_, [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const v1::ListWorkersResponse list, connection.Workers());
    return std::ranges::count(list.workers(), worker_name_, &v1::Worker::name) > 0;
  }));
  return worker_name_;
}

}  // namespace lockstep
