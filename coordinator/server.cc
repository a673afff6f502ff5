#include "coordinator/server.h"

#include <fcntl.h>

#include <array>
#include <iostream>

#include "absl/strings/match.h"
#include "common/daemon.h"
#include "common/lease.h"
#include "common/rpc.h"
#include "common/status.h"
#include "coordinator/file_service.h"
#include "coordinator/job_service.h"
#include "coordinator/schema.h"
#include "coordinator/worker_services.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

namespace lockstep {
namespace {

absl::StatusOr<std::unique_ptr<grpc::Server>> Listen(
    const std::string& address, std::span<const std::unique_ptr<grpc::Service>> services) {
  if (!absl::StrContains(address, ':')) {
    return BadInput("--listen is ", address, "; give HOST:PORT, such as 127.0.0.1:7411");
  }
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  for (const auto& service : services) builder.RegisterService(service.get());
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", address, "; the port may be taken, or the address not this host's"));
  }
  const bool is_tcp = !absl::StartsWith(address, "unix:");
  std::cout << "listening on "
            << (is_tcp ? absl::StrCat(address.substr(0, address.rfind(':') + 1), port) : address)
            << '\n'
            << std::flush;
  return server;
}

absl::StatusOr<std::unique_ptr<Storage>> OpenStorage(const CoordinatorOptions& options,
                                                     JobStore& store, Rendezvous& rendezvous) {
  // Several coordinators may use one shared folder.
  ASSIGN_OR_RETURN(const std::string id, store.ClusterId());
  const bool has_folder = !options.checkpoint_dir.empty();
  ASSIGN_OR_RETURN(const std::set<std::string> folders, store.FoldersInUse());
  return Storage::Open({.state = options.state_dir,
                        .root = has_folder ? Path(options.checkpoint_dir) / id : Path(),
                        .is_shared = has_folder || !options.users_file.empty()},
                       folders, rendezvous);
}

}  // namespace

absl::Status ServeCoordinator(const CoordinatorOptions& options) {
  // Declared first, so that a new user waits for its lock until the state folder is free.
  File users;
  if (!options.users_file.empty()) {
    ASSIGN_OR_RETURN(users, File::Open(options.users_file, O_RDWR));
  }
  const Path state = options.state_dir;
  ASSIGN_OR_RETURN(const File claim, ClaimStateFolder(state));
  ASSIGN_OR_RETURN(Database database, Database::Open(state / "jobs.sqlite"));
  RETURN_IF_ERROR(Migrate(database));
  JobStore store(database, Reserve(state / "reserve"));
  Rendezvous rendezvous;
  ASSIGN_OR_RETURN(const std::unique_ptr<Storage> storage, OpenStorage(options, store, rendezvous));
  const bool has_users = !options.users_file.empty();
  const absl::Duration lease = absl::Seconds(options.lease_seconds);
  SharedCluster cluster(store, *storage, {.lease = lease, .adopts = !has_users});
  RETURN_IF_ERROR(cluster->Recover());
  ASSIGN_OR_RETURN(const std::set<std::string> in_use, store.FoldersInUse());
  storage->Sweep(in_use);

  std::atomic<bool> closing = false;
  const std::array services = {
      MakeJobService(cluster, store, *storage), MakeFileService(*storage, store),
      MakeWorkerService(cluster, *storage, closing), MakeRendezvousService(rendezvous)};
  ASSIGN_OR_RETURN(const std::unique_ptr<grpc::Server> server, Listen(options.listen, services));

  absl::Time ticked = SteadyNow();
  while (WaitForStopSignal(absl::Milliseconds(has_users ? 20 : 100)) == 0) {
    if (has_users && users.TryLock(File::Lock::kExclusive)) break;
    if (SteadyNow() - ticked < std::min(lease / kHeartbeatsPerLease, absl::Milliseconds(500)))
      continue;
    cluster->Tick();
    ticked = SteadyNow();
  }
  closing = true;
  server->Shutdown(absl::ToChronoTime(absl::Now()));
  return absl::OkStatus();
}

}  // namespace lockstep
