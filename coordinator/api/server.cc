#include "coordinator/api/server.h"

#include <fcntl.h>

#include <array>
#include <iostream>

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "common/daemon/chore.h"
#include "common/daemon/daemon.h"
#include "common/formats/state_folder.h"
#include "common/net/address.h"
#include "common/net/lease.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "coordinator/api/maintenance.h"
#include "coordinator/api/metrics.h"
#include "coordinator/api/pages.h"
#include "coordinator/api/services.h"
#include "coordinator/store/schema.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

namespace lockstep {
namespace {

absl::StatusOr<std::unique_ptr<grpc::Server>> Listen(
    const std::string& address, std::span<const std::unique_ptr<grpc::Service>> services,
    Certificate* certificate, absl::Duration lease, prometheus::Registry& calls) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(
      address,
      certificate != nullptr ? certificate->GrpcCredentials() : grpc::InsecureServerCredentials(),
      &port);
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> meters;
  meters.push_back(MeterCalls(calls));
  builder.experimental().SetInterceptorCreators(std::move(meters));
  // With fewer pollers, threads start and end with nearly every heartbeat of a large cluster.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 16);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  // gRPC pings to measure a connection too, and must not close one that its lease would outlast.
  const auto ping_timeout = static_cast<int>(absl::ToInt64Milliseconds(lease + absl::Minutes(1)));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, ping_timeout);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", ping_timeout);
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

// Refuses an address that other hosts can reach unless there are TLS and tokens, or --insecure.
absl::Status CheckExposure(const CoordinatorOptions& options) {
  if (!absl::StrContains(options.listen, ':'))
    return ParseHostPort("--listen", options.listen).status();
  if (!options.http.empty()) RETURN_IF_ERROR(ParseHostPort("--http", options.http).status());
  const bool has_tls = !options.tls_cert.empty();
  const bool has_tokens = !options.admin_token_file.empty();
  for (const std::string& address : {options.listen, options.http}) {
    if (address.empty() || (has_tls && has_tokens) || IsLocalAddress(address)) continue;
    LOG_IF(WARNING, options.insecure) << address << " is open to other hosts without "
                                      << (has_tls      ? "tokens"
                                          : has_tokens ? "TLS"
                                                       : "TLS or tokens");
    if (options.insecure) continue;
    return BadInput("other hosts can reach ", address, "; give ",
                    has_tls ? "" : "--tls-cert and --tls-key", has_tls || has_tokens ? "" : " and ",
                    has_tokens ? "" : "--admin-token-file",
                    ", or --insecure on a network that you trust");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<FileStore>> OpenFileStore(const CoordinatorOptions& options,
                                                         std::unique_ptr<ObjectStorage> objects,
                                                         Stores& stores) {
  // A reader renews its hold often, and this many leases let it sit out the coordinator's restart.
  constexpr int kLeasesPerHold = 12;
  // Several coordinators may share one --checkpoint-dir, so each has a subfolder named by its id.
  ASSIGN_OR_RETURN(const std::string id, stores.ClusterId());
  const bool has_folder = !options.checkpoint_dir.empty();
  const bool is_shared = objects == nullptr && (has_folder || !options.users_file.empty());
  return FileStore::Open(
      {.folders = {.state = options.state_dir,
                   .root = has_folder ? Path(options.checkpoint_dir) / id : Path(),
                   .is_shared = is_shared},
       .upload_grace = options.upload_grace,
       .hold_duration = absl::Seconds(options.lease_seconds) * kLeasesPerHold},
      std::move(objects), stores);
}

// Serves until a signal comes, or the last user of a local cluster has gone.
absl::Status Run(const CoordinatorOptions& options, Components& components,
                 Certificate* certificate, const File& users) {
  prometheus::Registry calls;
  const std::array services = {MakeJobService(components), MakeFileService(components),
                               MakeAdminService(components), MakeWorkerService(components),
                               MakeRendezvousService(components)};
  const absl::Duration lease = components.lease;
  ASSIGN_OR_RETURN(const auto server, Listen(options.listen, services, certificate, lease, calls));

  std::atomic<int64_t> ticked = absl::ToUnixNanos(SteadyNow());
  const auto since_tick = [&] { return SteadyNow() - absl::FromUnixNanos(ticked); };
  const auto answer = [&](const HttpServer::Request& request) -> HttpServer::Response {
    const bool is_ready = !components.is_closing && since_tick() < lease;
    if (request.path == "/healthz" || (request.path == "/readyz" && is_ready))
      return {.body = "ok\n"};
    if (request.path == "/readyz") return {503, "the coordinator is stopping, or is held up\n"};
    return AnswerPage(request, components, calls,
                      !components.access.asks_for_tokens() && !options.insecure);
  };
  const absl::StatusOr<std::unique_ptr<HttpServer>> pages =
      options.http.empty() ? nullptr : HttpServer::Start(options.http, certificate, answer);
  const Chore reloader(absl::Seconds(1), [&] {
    if (certificate != nullptr) certificate->Reload();
    components.access.Reload();
  });
  const absl::Duration tenth = components.retention.value_or(absl::InfiniteDuration()) / 10;
  const Chore collector(std::clamp(tenth, absl::Seconds(1), absl::Hours(1)), [&] {
    const absl::Status status = CollectGarbage({}, components).status();
    LOG_IF(WARNING, !status.ok()) << "cannot collect garbage: " << status.message();
  });

  const bool has_users = !options.users_file.empty();
  while (pages.ok() && WaitForStopSignal(absl::Milliseconds(has_users ? 20 : 100)) == 0) {
    if (has_users && users.TryLock(File::Lock::kExclusive)) break;
    if (since_tick() < std::min(lease / 10, absl::Milliseconds(500))) continue;
    components.cluster->Tick();
    ticked = absl::ToUnixNanos(SteadyNow());
  }
  components.is_closing = true;
  server->Shutdown(absl::ToChronoTime(absl::Now()));
  components.janitor.Finish();
  return pages.status();
}

}  // namespace

absl::Status ServeCoordinator(const CoordinatorOptions& options) {
  RETURN_IF_ERROR(CheckExposure(options));
  std::unique_ptr<Certificate> certificate;
  if (!options.tls_cert.empty()) {
    ASSIGN_OR_RETURN(certificate, Certificate::Load(options.tls_cert, options.tls_key));
  }
  // This is declared before the claim on the state folder, and so is closed after it. A new client
  // that waits for the lock on this file then finds the state folder free.
  File users;
  if (!options.users_file.empty()) {
    ASSIGN_OR_RETURN(users, File::Open(options.users_file, O_RDWR));
  }
  const Path state = options.state_dir;
  if (Exists(state / kBackupFile))
    return BadInput(state.string(), " is a backup; `lockstep restore` makes a state folder of it");
  ASSIGN_OR_RETURN(const File claim, ClaimStateFolder(state));
  ASSIGN_OR_RETURN(Database database, Database::Open(state / kDatabaseFile));
  RETURN_IF_ERROR(Migrate(database));
  Stores stores(database, DiskReserve(state / "reserve"), state / "steps");
  AccessControl access(stores.database(), {options.admin_token_file, options.worker_token_file,
                                           options.calls_per_second});
  RETURN_IF_ERROR(access.Load());
  if (!access.asks_for_tokens() && !options.insecure && !access.List().empty()) {
    return BadInput(state.string(), " has tokens, and without --admin-token-file nobody would be ",
                    "asked for one; give that flag, or --insecure");
  }
  Rendezvous rendezvous;
  ASSIGN_OR_RETURN(ObjectStorage::Opened opened,
                   ObjectStorage::Open(options.storage, options.insecure, stores));
  ASSIGN_OR_RETURN(const std::unique_ptr<FileStore> files,
                   OpenFileStore(options, std::move(opened.storage), stores));
  Janitor janitor(stores, *files);
  StateStreams streams;
  const absl::Duration lease = absl::Seconds(options.lease_seconds);
  // An attempt that began with other storage has written its shards there.
  SharedCluster cluster(stores, {*files, janitor, rendezvous}, streams,
                        {.lease = lease,
                         .adopts = options.users_file.empty() && !opened.has_changed,
                         .has_object_storage = files->objects() != nullptr});
  RETURN_IF_ERROR(cluster.Recover());
  RETURN_IF_ERROR(files->RemoveLeftovers());
  janitor.Start();
  JobChecks checks(cluster, streams);
  Components components = {stores,
                           *files,
                           janitor,
                           rendezvous,
                           access,
                           streams,
                           cluster,
                           checks,
                           certificate.get(),
                           options.retention,
                           options.max_upload_bytes,
                           options.storage,
                           lease};
  return Run(options, components, certificate.get(), users);
}

}  // namespace lockstep
