#include "worker/server.h"

#include <atomic>
#include <csignal>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "common/daemon/daemon.h"
#include "common/daemon/scrape.h"
#include "common/net/address.h"
#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/rank_program.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/host.h"
#include "worker/registration.h"

namespace lockstep {
namespace {

// Waits for the coordinator, and returns how long its leases last. Returns Cancelled if the worker
// is told to stop.
absl::StatusOr<absl::Duration> AskForLease(const Access& access) {
  ASSIGN_OR_RETURN(const auto channel, OpenChannel(access));
  v1::WorkerService::Stub stub(channel);
  absl::Time complaint = SteadyNow() + absl::Seconds(2);
  while (true) {
    const absl::StatusOr<v1::Terms> terms =
        Call(stub, &v1::WorkerService::Stub::GetTerms, {}, absl::Seconds(2));
    if (terms.ok()) return FromProto(terms->lease());
    if (absl::IsUnimplemented(terms.status())) {
      return absl::FailedPreconditionError(
          "the coordinator speaks an earlier protocol; upgrade it before its workers");
    }
    if (!IsTransient(terms.status())) return terms.status();
    if (WaitForStopSignal(absl::Milliseconds(50)) != 0) return absl::CancelledError();
    if (SteadyNow() < complaint) continue;
    LOG(WARNING) << ExplainUnreachable(access, terms.status().message());
    complaint = SteadyNow() + absl::Minutes(1);
  }
}

// Returns why the lease ended, or OK if the worker was told to stop.
absl::Status HoldLease(const WorkerContext& context, const v1::Worker& worker,
                       std::atomic<bool>& is_connected) {
  Registration registration(context, worker);
  const absl::Cleanup disconnect = [&] { is_connected = false; };
  for (bool is_leaving = false;;) {
    const int signal = WaitForStopSignal(absl::Milliseconds(50));
    if (signal == SIGINT || (signal != 0 && is_leaving)) return absl::OkStatus();
    LOG_IF(INFO, signal != 0) << "draining; a second signal stops at once";
    is_leaving = is_leaving || signal != 0;
    absl::Status lease = registration.Maintain(is_leaving);
    if (registration.IsRemoved()) {
      LOG(INFO) << "an admin has removed this worker";
      return absl::OkStatus();
    }
    if (is_leaving && (!lease.ok() || registration.MayLeave())) return absl::OkStatus();
    if (!lease.ok()) return lease;
    is_connected = registration.IsConnected();
  }
}

HttpServer::Response Answer(const std::string& path, const Cache& cache, bool is_connected) {
  if (path == "/healthz" || (path == "/readyz" && is_connected)) return {.body = "ok\n"};
  if (path == "/readyz") return {503, "the worker is not connected to its coordinator\n"};
  if (path != "/metrics") return {404, "a worker has /healthz, /readyz and /metrics\n"};
  Scrape scrape;
  scrape.Gauge("lockstep_worker_connected", "1 while the worker holds a lease.",
               is_connected ? 1 : 0);
  scrape.Gauge("lockstep_worker_cache_bytes", "The total size of the worker's cached inputs.",
               static_cast<double>(cache.Bytes()));
  return scrape.Finish();
}

bool IsRefusal(const absl::Status& end) {
  return absl::IsInvalidArgument(end) || absl::IsFailedPrecondition(end) ||
         absl::IsUnauthenticated(end) || absl::IsPermissionDenied(end);
}

}  // namespace

absl::Status ServeWorker(const WorkerOptions& options) {
  if (!options.http.empty()) {
    RETURN_IF_ERROR(ParseHostPort("--http", options.http).status());
    if (!options.access.insecure && !IsLocalAddress(options.http))
      return BadInput("a worker's --http has no TLS and no tokens; use 127.0.0.1, or --insecure");
  }
  const Path state = std::filesystem::absolute(options.state_dir);
  ASSIGN_OR_RETURN(const File claim, ClaimStateFolder(state));
  const Path cache_folder = options.cache_dir.empty() ? state / "cache" : Path(options.cache_dir);
  RETURN_IF_ERROR(MakePrivateFolder(cache_folder));
  Remove(state / "attempts");

  ASSIGN_OR_RETURN(const Host host, SurveyHost(options));
  const v1::Worker& worker = host.worker;
  Cache cache(cache_folder, options.cache_bytes, options.stored_files);
  ASSIGN_OR_RETURN(const std::string rank_program, RankProgram());
  std::atomic<bool> is_connected = false;
  std::unique_ptr<HttpServer> pages;
  if (!options.http.empty()) {
    ASSIGN_OR_RETURN(pages, HttpServer::Start(options.http, nullptr, [&](const auto& request) {
                       return Answer(request.path, cache, is_connected);
                     }));
  }

  // If the name is taken at the start, it belongs to another worker, unless that lease soon runs
  // out. Once this worker has held the name, only an earlier lease of its own can be in the way, so
  // it waits without a deadline.
  std::optional<absl::Time> name_deadline;
  while (true) {
    LOG(INFO) << "connecting to " << options.access.coordinator << " with "
              << Counted(worker.slots(), v1::Device_Name(worker.device()) + " slot");
    const absl::StatusOr<absl::Duration> lease = AskForLease(options.access);
    if (!lease.ok()) return absl::IsCancelled(lease.status()) ? absl::OkStatus() : lease.status();
    if (!name_deadline) name_deadline = SteadyNow() + 1.5 * kDefaultLease;
    // Each lease has new connections, whose keepalive allows for its length.
    ASSIGN_OR_RETURN(const auto coordinator, OpenChannel(options.access, *lease));
    ASSIGN_OR_RETURN(const auto transfers, OpenChannel(options.access, *lease));
    const WorkerContext context = {
        worker.name(),   worker.numerics(), rank_program, state / "attempts", cache,
        host.data_roots, coordinator,       transfers,    host.slot_cores};
    absl::Status end = HoldLease(context, worker, is_connected);
    if (end.ok() || IsRefusal(end)) return end;
    if (!absl::IsAlreadyExists(end)) name_deadline = absl::InfiniteFuture();
    if (SteadyNow() > *name_deadline) return end;
    LOG(WARNING) << "no lease: " << end.message();
    if (absl::IsAlreadyExists(end) && WaitForStopSignal(absl::Milliseconds(500)) != 0)
      return absl::OkStatus();
  }
}

}  // namespace lockstep
