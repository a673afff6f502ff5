#include "coordinator/api/metrics.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/daemon/scrape.h"
#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "prometheus/counter.h"
#include "prometheus/histogram.h"

namespace lockstep {
namespace {

namespace hooks = grpc::experimental;

class CallMeter final : public hooks::ServerInterceptorFactoryInterface {
 public:
  explicit CallMeter(prometheus::Registry& registry)
      : counts_(prometheus::BuildCounter()
                    .Name("lockstep_rpcs_total")
                    .Help("Calls that have ended.")
                    .Register(registry)),
        times_(prometheus::BuildHistogram()
                   .Name("lockstep_rpc_seconds")
                   .Help("The time that unary calls took.")
                   .Register(registry)) {}

  hooks::Interceptor* CreateServerInterceptor(hooks::ServerRpcInfo* call) override {
    // Only known methods are counted, or a caller could add a series for every name it makes up.
    const std::string_view path = call->method() == nullptr ? "" : call->method();
    const auto* method = google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(
        absl::StrReplaceAll(absl::StripPrefix(path, "/"), {{"/", "."}}));
    return method == nullptr ? nullptr : new Call(*this, *method);
  }

 private:
  class Call final : public hooks::Interceptor {
   public:
    Call(CallMeter& meter, const google::protobuf::MethodDescriptor& method)
        : meter_(meter), method_(method) {}

    void Intercept(hooks::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(hooks::InterceptionHookPoints::PRE_SEND_STATUS))
        meter_.Count(method_, FromRpc(batch->GetSendStatus()).code(), SteadyNow() - start_);
      batch->Proceed();
    }

   private:
    CallMeter& meter_;
    const google::protobuf::MethodDescriptor& method_;
    const absl::Time start_ = SteadyNow();
  };

  void Count(const google::protobuf::MethodDescriptor& method, absl::StatusCode code,
             absl::Duration time) {
    const std::string name(method.name());
    counts_.Add({{"method", name}, {"code", absl::StatusCodeToString(code)}}).Increment();
    if (method.client_streaming() || method.server_streaming()) return;
    times_.Add({{"method", name}}, bounds_).Observe(absl::ToDoubleSeconds(time));
  }

  const prometheus::Histogram::BucketBoundaries bounds_ = {0.001, 0.005, 0.02, 0.1, 0.5, 2, 10};
  prometheus::Family<prometheus::Counter>& counts_;
  prometheus::Family<prometheus::Histogram>& times_;
};

void AddWorkers(const std::vector<v1::Worker>& workers, Scrape& scrape) {
  std::map<std::string, int> states = {{"ready", 0}, {"cordoned", 0}, {"draining", 0}};
  std::map<std::string, int> slots = {{"busy", 0}, {"free", 0}, {"withheld", 0}};
  int quarantined = 0;
  for (const v1::Worker& worker : workers) {
    ++states[worker.draining() ? "draining" : worker.cordoned() ? "cordoned" : "ready"];
    const int idle = worker.slots() - worker.busy_slots();
    const int withheld = worker.draining() || worker.cordoned()
                             ? idle
                             : std::min(idle, worker.quarantined_slots_size());
    slots["busy"] += worker.busy_slots();
    slots["withheld"] += withheld;
    slots["free"] += idle - withheld;
    quarantined += worker.quarantined_slots_size();
    if (!worker.has_free_disk_bytes()) continue;
    scrape.Gauge("lockstep_worker_disk_free_bytes",
                 "Free space on the disk of a worker's state folder.",
                 static_cast<double>(worker.free_disk_bytes()), {{"worker", worker.name()}});
  }
  for (const auto& [state, count] : states)
    scrape.Gauge("lockstep_workers", "Connected workers.", count, {{"state", state}});
  for (const auto& [state, count] : slots)
    scrape.Gauge("lockstep_slots", "Slots of the connected workers.", count, {{"state", state}});
  scrape.Gauge("lockstep_quarantined_slots", "Slots whose ranks kept failing.", quarantined);
}

// A copy of what the metrics need of the unfinished jobs, so that the cluster is locked briefly.
struct Activity {
  struct Running {
    prometheus::Labels labels;
    v1::StepMetrics latest;
    int checkpoint_step;
    v1::StepMetrics validation = {};
  };

  std::vector<Running> runs;
  std::map<std::string, absl::Duration> longest_waits;
};

Activity ActivityOf(const std::list<ActiveJob>& jobs) {
  Activity activity;
  const absl::Time now = absl::Now();
  for (const ActiveJob& active : jobs) {
    const v1::Job& job = active.job;
    absl::Duration& longest = activity.longest_waits[job.team()];
    for (int index = 0; index < job.runs_size(); ++index) {
      const v1::Run& run = job.runs(index);
      if (run.has_waiting_since())
        longest = std::max(longest, now - FromProto(run.waiting_since()));
      if (run.state() != v1::RUNNING) continue;
      activity.runs.push_back({{{"job_id", job.id()}, {"run", run.name()}, {"team", job.team()}},
                               run.latest(),
                               run.checkpoint_step()});
      if (active.record.validations().contains(index))
        activity.runs.back().validation = active.record.validations().at(index);
    }
  }
  return activity;
}

void AddActivity(const Activity& activity, Scrape& scrape) {
  for (const auto& [team, wait] : activity.longest_waits) {
    scrape.Gauge("lockstep_longest_wait_seconds",
                 "The longest that any of a team's queued runs has waited.",
                 absl::ToDoubleSeconds(wait), {{"team", team}});
  }
  for (const auto& [labels, latest, checkpoint_step, validation] : activity.runs) {
    scrape.Gauge("lockstep_run_step", "A run's last finished step.", latest.step(), labels);
    scrape.Gauge("lockstep_run_checkpoint_step", "The step of a run's newest checkpoint.",
                 checkpoint_step, labels);
    if (validation.has_val_loss())
      scrape.Gauge("lockstep_run_val_loss", "A run's last validation loss.", validation.val_loss(),
                   labels);
    if (validation.has_val_accuracy())
      scrape.Gauge("lockstep_run_val_accuracy", "A run's last validation accuracy.",
                   validation.val_accuracy(), labels);
    if (latest.has_expert_imbalance())
      scrape.Gauge(
          "lockstep_run_expert_imbalance",
          "The largest ratio of an expert's load to its layer's mean, in a run's last step.",
          latest.expert_imbalance(), labels);
    if (latest.has_targets())
      scrape.Gauge("lockstep_run_targets", "The targets of a run's last finished step.",
                   latest.targets(), labels);
    if (!latest.has_loss()) continue;
    scrape.Gauge("lockstep_run_loss", "The loss of a run's last finished step.", latest.loss(),
                 labels);
    scrape.Gauge("lockstep_run_step_seconds", "The duration of a run's last finished step.",
                 latest.step_seconds(), labels);
  }
}

absl::Status AddStored(JobStore& store, Scrape& scrape) {
  ASSIGN_OR_RETURN(auto counts, store.CountJobs());
  std::set<std::string> teams = {kDefaultTeam};
  for (const auto& [key, count] : counts) teams.insert(key.first);
  for (const std::string& team : teams) {
    for (const v1::State state :
         {v1::QUEUED, v1::RUNNING, v1::SUCCEEDED, v1::FAILED, v1::CANCELLED}) {
      scrape.Gauge("lockstep_jobs", "Stored jobs.", static_cast<double>(counts[{team, state}]),
                   {{"team", team}, {"state", absl::AsciiStrToLower(v1::State_Name(state))}});
    }
  }
  // Every kind has a series from the start, as Prometheus's rate() misses a series' first value.
  std::map<v1::Event::Kind, int64_t> events = store.CountEvents();
  for (int number = 1; number <= v1::Event::Kind_MAX; ++number) {
    const auto kind = static_cast<v1::Event::Kind>(number);
    scrape.Counter("lockstep_events_total", "Job events, as `lockstep events` shows them.",
                   static_cast<double>(events[kind]),
                   {{"kind", absl::AsciiStrToLower(v1::Event::Kind_Name(kind))}});
  }
  return absl::OkStatus();
}

}  // namespace

std::unique_ptr<hooks::ServerInterceptorFactoryInterface> MeterCalls(
    prometheus::Registry& registry) {
  return std::make_unique<CallMeter>(registry);
}

absl::StatusOr<HttpServer::Response> MetricsPage(Components& components,
                                                 const prometheus::Registry& calls) {
  Scrape scrape;
  const std::vector<v1::Worker> workers = components.cluster->admin_requests().ListWorkers();
  AddWorkers(workers, scrape);
  const Activity activity = ActivityOf(components.cluster->unfinished_jobs());
  AddActivity(activity, scrape);
  RETURN_IF_ERROR(AddStored(components.stores.jobs(), scrape));
  const std::vector<v1::Team> teams = components.cluster->admin_requests().ListTeams();
  for (const v1::Team& team : teams) {
    const prometheus::Labels labels = {{"team", team.name()}};
    scrape.Gauge("lockstep_team_busy_slots", "Slots that a team's runs hold.", team.busy_slots(),
                 labels);
    if (team.has_quota())
      scrape.Gauge("lockstep_team_quota_slots", "The most slots that a team's runs may hold.",
                   team.quota(), labels);
  }
  const int64_t lost = components.cluster->leases_lost();
  scrape.Counter("lockstep_leases_lost_total", "Workers that fell silent.",
                 static_cast<double>(lost));
  scrape.Gauge("lockstep_cluster_lock_longest_hold_seconds",
               "The longest hold of the cluster's lock in the last five to ten minutes.",
               absl::ToDoubleSeconds(components.cluster.LongestHold()));
  scrape.Gauge("lockstep_disk_free_bytes",
               "Free space on the state disk or the checkpoint disk, whichever has less.",
               static_cast<double>(components.files.FreeBytes()));
  if (components.certificate != nullptr) {
    scrape.Gauge("lockstep_certificate_expiry_timestamp_seconds",
                 "When the TLS certificate expires.",
                 static_cast<double>(absl::ToUnixSeconds(components.certificate->expiry())));
  }
  return scrape.Finish(&calls);
}

}  // namespace lockstep
