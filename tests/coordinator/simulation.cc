#include "tests/coordinator/simulation.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <random>
#include <stdexcept>

#include "common/net/lease.h"
#include "common/spec/failure.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "coordinator/cluster/cluster.h"
#include "tests/coordinator/simulated_premises.h"

namespace lockstep {
namespace {

constexpr absl::Duration kLease = absl::Seconds(10);

void Require(bool holds, const char* invariant) {
  if (!holds) throw std::runtime_error(invariant);
}

// The "weights" after a step depend on every step before it.
uint64_t Train(uint64_t weights, int step) { return weights * 6364136223846793005 + step; }

uint64_t Undisturbed(uint64_t seed, int steps) {
  for (int step = 1; step <= steps; ++step) seed = Train(seed, step);
  return seed;
}

// A worker's ranks of one attempt.
struct Ranks {
  v1::Assignment assignment;
  bool alive = true;
  std::optional<int> step = {};  // Once they have loaded.
  uint64_t weights = 0;
  v1::Report queued = {};
  // Sent, and not acknowledged.
  std::optional<v1::ReportAttemptRequest> unacknowledged = {};
  int64_t sequence = 0;

  void End(std::optional<v1::Failure::Kind> kind) {
    if (!std::exchange(alive, false)) return;
    if (kind)
      (*queued.add_failures() = MakeFailure(*kind, "fault")).set_rank(assignment.ranks(0).rank());
    queued.set_released(true);
  }
};

struct Worker {
  v1::Worker facts;
  bool is_up = true;
  bool is_cut_off = false;
  bool is_leaving = false;
  std::string lease = {};
  absl::Time expiry = {};
  std::optional<Cluster::Session> session = {};
  std::deque<v1::RegisterResponse> stream = {};
  bool has_news = false;
  std::map<std::string, Ranks> attempts = {};

  void LoseLease() {
    lease.clear();
    session.reset();
    stream.clear();
    attempts.clear();
  }
};

struct Client {
  v1::CreateJobRequest request;
  std::string id = {};
  int resumes = 0;
  bool may_fail = false;
  // By run, the newest good checkpoint that was seen.
  std::map<int, int> saved = {};
};

enum Fault : uint8_t {
  kRankCrash,
  kWorkerCrash,
  kPartition,
  kFullDisk,
  kBadData,  // These may spend an attempt.
  kCoordinatorCrash,
  kDamage,
  kDrain,
  kCancel,
  kFaults
};

class Simulation {
 public:
  Simulation(uint64_t seed, Database& database, Tally& tally)
      : random_(seed), database_(database), store_(database, Reserve()), tally_(tally) {
    premises_.is_dead = [this] {
      if (is_stormy_ && !is_dead_ && allowed_[kCoordinatorCrash] && Chance(25)) {
        ++tally_["crashes within a call"];
        is_dead_ = true;
        Protect();
      }
      return is_dead_;
    };
    for (bool& allowed : allowed_) allowed = Chance(2);
    for (int index = 0, count = 2 + Below(2); index < count; ++index) {
      v1::Worker& facts = workers_.emplace_back().facts;
      facts.set_name(absl::StrCat("w", index));
      facts.set_slots(2);
      facts.set_device(v1::CPU);
      facts.set_numerics("n");
    }
    for (int index = 0, count = 1 + Below(2); index < count; ++index) {
      clients_.push_back({RandomJob(index)});
      clients_.back().request.mutable_spec()->set_priority(Below(2));
    }
    StartCoordinator();
  }

  void Run() {
    for (int turn = 0, turns = 30 + Below(110); turn < turns; ++turn) {
      Chance(6) ? Disturb() : Act();
      Check();
    }
    Heal();
    for (int round = 0; !AllFinal(); ++round) {
      Require(round < 200, "every job ends once the faults do");
      Round();
      if (round % 4 == 3) Pass(absl::Seconds(3));
      Check();
    }
    for (const Client& client : clients_) CheckEnd(client);
    for (const Client& client : clients_) Require(cluster_->DeleteJob(client.id).ok(), "delete");
    Require(store_.ListJobs({}, 0, 1)->items.empty(), "a repeated request makes one job");
    Require(premises_.open.empty() && premises_.sealed.empty(), "no file is left");
    database_.Execute("DELETE FROM workers", {}).IgnoreError();
  }

 private:
  int Below(size_t count) { return static_cast<int>(random_() % count); }
  bool Chance(int one_in) { return Below(one_in) == 0; }

  v1::CreateJobRequest RandomJob(int index) {
    v1::CreateJobRequest request;
    request.set_request_id(absl::StrCat("r", index));
    request.add_inputs()->set_path("t");
    v1::JobSpec& spec = *request.mutable_spec();
    spec.set_seed(random_());
    spec.mutable_model()->mutable_llama();
    spec.mutable_data()->set_tokens("t");
    spec.mutable_data()->set_sequence_length(2);
    spec.mutable_optimizer()->mutable_sgd();
    spec.set_batch_size(4);
    spec.set_steps(4 + Below(8));
    spec.mutable_checkpoint()->set_every(1 + Below(3));
    spec.mutable_checkpoint()->set_keep(1 + Below(2));
    spec.set_max_attempts(1 + Below(4));
    spec.mutable_mesh()->set_shard(1 + Below(4));
    spec.mutable_min_mesh()->set_shard(1 + Below(spec.mesh().shard()));
    if (Chance(6)) spec.mutable_compare()->add_candidates();
    return request;
  }

  // The coordinator.

  void Protect() {
    database_.Script(is_dead_ || is_full_ ? "PRAGMA query_only = 1" : "PRAGMA query_only = 0")
        .IgnoreError();
  }

  void StartCoordinator() {
    is_dead_ = false;
    Protect();
    cluster_.emplace(store_, premises_, Cluster::Options{kLease}, Cluster::Time{now_, now_});
    Require(cluster_->Recover().ok(), "the coordinator starts");
    if (!Survived()) return;
    // As Storage::Sweep does.
    const auto is_unused = [kept = *store_.FoldersInUse()](const auto& entry) {
      return !kept.contains(entry.first);
    };
    std::erase_if(premises_.open, is_unused);
    std::erase_if(premises_.sealed, is_unused);
  }

  void KillCoordinator() {
    cluster_.reset();
    broken_.clear();
    for (Worker& worker : workers_) {
      worker.session.reset();
      worker.stream.clear();
    }
  }

  // Call after each call to the cluster. If it died meanwhile, the answer never arrives.
  bool Survived() {
    if (is_dead_) KillCoordinator();
    return cluster_.has_value();
  }

  std::vector<ActiveJob> Stored() { return *store_.Unfinished(); }
  bool Reaches(const Worker& worker) const {
    return cluster_ && worker.is_up && !worker.is_cut_off;
  }

  // The workers.

  void Register(Worker& worker) {
    if (!Reaches(worker) || worker.session) return;
    v1::RegisterRequest request;
    *request.mutable_worker() = worker.facts;
    request.set_protocol(kWorkerProtocol);
    request.set_lease_id(worker.lease);
    for (const auto& [id, ranks] : worker.attempts) request.add_attempt_ids(id);
    const absl::StatusOr<Cluster::Session> session = cluster_->Join(request);
    if (!Survived()) return;
    if (!session.ok()) return worker.LoseLease();
    worker.session = *session;
    worker.lease = session->lease;
    worker.expiry = now_ + kLease;
  }

  void Hang(Worker& worker) {
    if (worker.session && !worker.is_cut_off) broken_.push_back(*worker.session);
    worker.LoseLease();
  }

  void SendAssignments(Worker& worker) {
    if (!Reaches(worker) || !worker.session) return;
    const std::set<std::string> news = cluster_->TakeNews();
    for (Worker& any : workers_) any.has_news = any.has_news || news.contains(any.facts.name());
    if (!std::exchange(worker.has_news, false)) return;
    absl::StatusOr<v1::RegisterResponse> wanted = cluster_->Assignments(*worker.session);
    wanted.ok() ? worker.stream.push_back(*std::move(wanted)) : worker.LoseLease();
  }

  void ReadAssignments(Worker& worker) {
    if (worker.stream.empty() || worker.is_cut_off) return;
    const v1::RegisterResponse wanted = std::move(worker.stream.front());
    worker.stream.pop_front();
    std::erase_if(worker.attempts, [&](const auto& entry) {
      return std::ranges::count(wanted.assignments(), entry.first, &v1::Assignment::attempt_id) ==
             0;
    });
    for (const v1::Assignment& assignment : wanted.assignments()) {
      if (!worker.attempts.contains(assignment.attempt_id())) CheckStart(worker, assignment);
      Ranks& ranks = worker.attempts[assignment.attempt_id()];
      ranks.assignment = assignment;
      if (assignment.stop()) ranks.End(std::nullopt);
    }
    if (wanted.leaving() && wanted.assignments().empty()) {
      Hang(worker);
      worker.is_up = worker.is_leaving = false;
    }
  }

  void Load(Worker& worker, Ranks& ranks) {
    const v1::Assignment& assignment = ranks.assignment;
    ranks.weights = assignment.spec().seed();
    if (assignment.start_step() > 0) {
      if (!Reaches(worker)) return;
      v1::GetRestorePointRequest request;
      request.set_lease_id(worker.lease);
      request.set_attempt_id(assignment.attempt_id());
      const auto saved = cluster_->RestorePoint(request);
      if (absl::IsAborted(saved.status())) return;
      Require(saved.ok() && premises_.sealed.contains(saved->folder), "a restore point stays");
      if (premises_.sealed[saved->folder]) return ranks.End(v1::Failure::DAMAGED_CHECKPOINT);
      ranks.weights = std::stoull(saved->manifest.shards(0).digest().substr(0, 16), nullptr, 16);
      ++tally_["restores"];
    }
    ranks.step = assignment.start_step();
  }

  void Save(Ranks& ranks) {
    const v1::Assignment& assignment = ranks.assignment;
    if (premises_.open.contains(assignment.attempt_id()))
      premises_.open[assignment.attempt_id()].insert(*ranks.step);
    for (const v1::Assignment::Rank& rank : assignment.ranks()) {
      v1::CheckpointPart& part = *ranks.queued.add_parts();
      part.set_rank(rank.rank());
      part.mutable_checkpoint()->set_step(*ranks.step);
      part.mutable_checkpoint()->set_format_version(1);
      part.mutable_checkpoint()->add_shards()->set_digest(
          absl::StrCat(absl::Hex(ranks.weights, absl::kZeroPad16), std::string(48, '0')));
    }
  }

  // An attempt takes a step only while all its ranks live, whatever the coordinator thinks of it.
  void Step(const std::string& id) {
    std::vector<Ranks*> all;
    int count = 0;
    for (Worker& worker : workers_) {
      if (!worker.attempts.contains(id)) continue;
      Ranks& ranks = worker.attempts[id];
      if (ranks.alive && !ranks.step) Load(worker, ranks);
      if (!ranks.alive || !ranks.step) continue;
      all.push_back(&ranks);
      count += ranks.assignment.ranks_size();
    }
    if (all.empty()) return;
    const v1::JobSpec& spec = all[0]->assignment.spec();
    if (count < RankCount(spec.mesh())) {
      if (met_.contains(id) && Chance(2)) all[0]->End(v1::Failure::LOST_TOUCH);
      return;
    }
    Ranks& first =
        **std::ranges::min_element(all, {}, [](Ranks* r) { return r->assignment.ranks(0).rank(); });
    if (met_.insert(id).second) first.queued.mutable_ready()->set_steps(spec.steps());
    const bool trains = *first.step < spec.steps();
    for (Ranks* ranks : all) {
      if (trains) ranks->weights = Train(ranks->weights, ++*ranks->step);
    }
    if (trains) {
      v1::StepMetrics& metrics = *first.queued.add_metrics();
      metrics.set_step(*first.step);
      metrics.set_tokens(static_cast<int64_t>(first.weights));
    }
    if (*first.step == spec.steps()) first.queued.set_fingerprint(first.weights);
    const bool ends = *first.step == spec.steps() || first.assignment.pause();
    for (Ranks* ranks : all) {
      if (ends || *ranks->step % spec.checkpoint().every() == 0) Save(*ranks);
      if (ends) ranks->End(std::nullopt);
    }
  }

  void StepAll(const Worker& worker) {
    for (const auto& [id, ranks] : worker.attempts) Step(id);
  }

  void SendReports(Worker& worker) {
    for (auto& [id, ranks] : worker.attempts) {
      if (!ranks.unacknowledged && ranks.queued.ByteSizeLong() > 0) {
        v1::ReportAttemptRequest& request = ranks.unacknowledged.emplace();
        request.set_lease_id(worker.lease);
        request.set_attempt_id(id);
        request.set_sequence(++ranks.sequence);
        request.mutable_report()->Swap(&ranks.queued);
      }
      if (!ranks.unacknowledged || !Reaches(worker)) continue;
      if (is_stormy_ && Chance(4)) delayed_.push_back(*ranks.unacknowledged);
      if (is_stormy_ && Chance(8)) continue;
      const absl::Status taken = cluster_->Report(*ranks.unacknowledged);
      if (!Survived() || (is_stormy_ && Chance(8))) continue;
      if (!taken.ok()) ranks.End(std::nullopt);
      // A release is repeated for as long as the assignment is listed.
      if (!ranks.unacknowledged->report().released()) ranks.unacknowledged.reset();
    }
  }

  void DeliverLate() {
    if (delayed_.empty() || !cluster_) return;
    const v1::ReportAttemptRequest& request = delayed_[Below(delayed_.size())];
    const bool is_current = cluster_->CheckAttempt(request.lease_id(), request.attempt_id()).ok();
    const int64_t changes = DatabaseChanges();
    const absl::Status taken = cluster_->Report(request);
    ++tally_[is_current ? "late reports" : "stale reports"];
    if (!is_current)
      Require(absl::IsAborted(taken) && changes == DatabaseChanges(),
              "a stale attempt writes nothing");
    Survived();
  }

  int64_t DatabaseChanges() {
    int64_t changes = 0;
    database_
        .Query("SELECT total_changes()", {},
               [&](const Database::Row& row) {
                 changes = row.Integer(0);
                 return absl::OkStatus();
               })
        .IgnoreError();
    return changes;
  }

  void Pass(absl::Duration time) {
    now_ += time;
    if (cluster_) cluster_->SetTime({now_, now_});
    for (Worker& worker : workers_) {
      if (!worker.lease.empty() && now_ >= worker.expiry) Hang(worker);
      Register(worker);
      Beat(worker);
    }
    if (cluster_) cluster_->Tick();
    Survived();
  }

  void Beat(Worker& worker) {
    if (worker.lease.empty() || !Reaches(worker)) return;
    v1::HeartbeatRequest request;
    request.set_lease_id(worker.lease);
    request.set_leaving(worker.is_leaving);
    const bool renewed = cluster_->Heartbeat(request).ok();
    if (!Survived()) return;
    worker.expiry = now_ + kLease;
    if (!renewed) Hang(worker);
  }

  void NoticeBrokenStreams() {
    while (cluster_ && !broken_.empty()) {
      const Cluster::Session session = broken_.back();
      broken_.pop_back();
      cluster_->Disconnect(session);
      Survived();
    }
  }

  void Submit(Client& client) {
    if (!cluster_) return;
    const absl::StatusOr<v1::Job> job = cluster_->CreateJob(client.request);
    if (!Survived() || (!job.ok() && is_full_)) return;
    Require(job.ok() && (client.id.empty() || client.id == job->id()), "a request has one job");
    client.id = job->id();
  }

  // The schedule.

  void Serve(Worker& worker) {
    Register(worker);
    if (!is_stormy_ || !Chance(5)) SendAssignments(worker);
    while (!worker.stream.empty() && !worker.is_cut_off && !(is_stormy_ && Chance(5)))
      ReadAssignments(worker);
    StepAll(worker);
    SendReports(worker);
  }

  void Act() {
    const int choice = Below(20);
    if (!cluster_ && choice < 5) return StartCoordinator();
    if (choice < 12) return Serve(workers_[Below(workers_.size())]);
    if (choice < 14) return Submit(clients_[Below(clients_.size())]);
    if (choice < 16) return DeliverLate();
    if (choice < 17) return NoticeBrokenStreams();
    Pass(absl::Seconds(1 + Below(4)));
  }

  void Round() {
    NoticeBrokenStreams();
    for (Client& client : clients_) {
      if (client.id.empty()) Submit(client);
    }
    for (Worker& worker : workers_) {
      worker.is_up = true;
      Serve(worker);
    }
    for (const v1::Worker& worker : cluster_->Workers()) {
      if (worker.draining() || worker.cordoned() || !worker.quarantined_slots().empty())
        cluster_->UncordonWorker(worker.name()).IgnoreError();
    }
  }

  void Disturb() {
    const auto fault = static_cast<Fault>(Below(kFaults));
    if (!allowed_[fault]) return;
    ++tally_["faults"];
    is_blameless_ = is_blameless_ && fault > kBadData;
    Worker& worker = workers_[Below(workers_.size())];
    Client& client = clients_[Below(clients_.size())];
    switch (fault) {
      case kRankCrash:
      case kBadData:
        for (Client& any : clients_) any.may_fail = any.may_fail || fault == kBadData;
        for (auto& [id, ranks] : worker.attempts)
          ranks.End(fault == kBadData ? v1::Failure::PERMANENT : v1::Failure::CRASH);
        return;
      case kWorkerCrash:
        Hang(worker);
        worker.is_up = !worker.is_up;
        return;
      case kPartition:
        worker.is_cut_off = !worker.is_cut_off;
        for (int turn = Below(5); turn > 0; --turn) Pass(absl::Seconds(3));
        return;
      case kFullDisk:
        for (Client& any : clients_) any.may_fail = true;
        is_full_ = !is_full_;
        return Protect();
      case kCoordinatorCrash:
        KillCoordinator();
        if (Chance(3)) Pass(absl::Seconds(Below(20)));
        return;
      case kDamage:
        for (auto& [folder, is_damaged] : premises_.sealed) is_damaged = is_damaged || Chance(2);
        return;
      case kDrain:
        return Drain(worker);
      default:
        return CancelOrResume(client);
    }
  }

  void Drain(Worker& worker) {
    if (Chance(2)) {
      worker.is_leaving = true;
      return Beat(worker);
    }
    const auto change = Chance(3) ? &Cluster::CordonWorker : &Cluster::DrainWorker;
    if (cluster_) ((*cluster_).*change)(worker.facts.name()).IgnoreError();
    Survived();
  }

  void CancelOrResume(Client& client) {
    if (!cluster_ || client.id.empty()) return;
    const v1::Job job = *cluster_->GetJob(client.id);
    v1::ResumeJobRequest request;
    request.set_id(client.id);
    request.set_request_id(absl::StrCat(++client.resumes));
    request.set_steps(job.runs(0).spec().steps() + Below(2));
    if (!IsFinal(job.state())) {
      cluster_->CancelJob(client.id).IgnoreError();
    } else if (cluster_->ResumeJob(request).ok() && Survived()) {
      Require(cluster_->ResumeJob(request).ok(), "a resume can be repeated");
      ++tally_["resumes"];
    }
    Survived();
  }

  void Heal() {
    is_stormy_ = is_full_ = false;
    Protect();
    if (!cluster_) StartCoordinator();
    for (Worker& worker : workers_) worker.is_cut_off = false;
  }

  bool AllFinal() {
    return std::ranges::none_of(clients_, [](const Client& c) { return c.id.empty(); }) &&
           std::ranges::all_of(clients_,
                               [&](const Client& client) {
                                 return IsFinal(cluster_->GetJob(client.id)->state());
                               }) &&
           Stored().empty();
  }

  // The invariants.

  void CheckStart(const Worker& worker, const v1::Assignment& assignment) {
    Require(started_.emplace(worker.facts.name(), assignment.attempt_id()).second,
            "no worker starts an attempt twice");
    for (const auto& [id, other] : worker.attempts) {
      for (const v1::Assignment::Rank& rank : assignment.ranks()) {
        Require(!other.alive || std::ranges::count(other.assignment.ranks(), rank.slot(),
                                                   &v1::Assignment::Rank::slot) == 0,
                "no slot is booked twice");
      }
    }
    const v1::JobSpec& spec = assignment.spec();
    Require(spec.name() == "reference" || spec.mesh().shard() >= spec.min_mesh().shard(),
            "no mesh is below min_mesh");
    if (spec.name() != "reference" && spec.mesh().shard() < spec.cut().data())
      ++tally_["smaller meshes"];
  }

  void Check() {
    if (std::exchange(checked_changes_, DatabaseChanges()) == checked_changes_) return;
    for (Client& client : clients_) {
      if (client.id.empty()) continue;
      const absl::StatusOr<ActiveJob> stored = store_.Get(client.id);
      Require(stored.ok(), "no job is lost");
      const auto& attempts = stored->record.attempts();
      Require(!IsFinal(stored->job.state()) || attempts.empty(), "a finished job has no attempt");
      for (int index = 0; index < stored->job.runs_size(); ++index) {
        const v1::Run& run = stored->job.runs(index);
        Require(std::ranges::count(attempts, index, &v1::AttemptRecord::run) <= 1,
                "no run runs twice");
        Require(run.failed_attempts() <= run.spec().max_attempts(),
                "max_attempts bounds the failures");
        Require(!is_blameless_ || run.failed_attempts() == 0,
                "restarts and drains spend no attempt");
        CheckCheckpoints(client, index, run);
      }
    }
  }

  void CheckCheckpoints(Client& client, int index, const v1::Run& run) {
    const auto page = *store_.ListCheckpoints(client.id, index, 0, 100);
    int good = 0;
    int newest = 0;
    bool accounts_for_last = client.saved[index] == 0;
    for (const v1::CheckpointSummary& saved : page.items) {
      accounts_for_last = accounts_for_last || saved.step() >= client.saved[index];
      if (!saved.damage().empty()) continue;
      ++good;
      newest = saved.step();
    }
    Require(accounts_for_last, "a committed checkpoint gives way only to a newer one");
    Require(good <= run.spec().checkpoint().keep(), "no more checkpoints are kept than asked");
    client.saved[index] = newest;
    if (newest == 0) return;
    Require(premises_.sealed.contains((*store_.GetCheckpoint(client.id, index, newest))->folder),
            "a committed checkpoint has its shards");
  }

  void CheckEnd(const Client& client) {
    const v1::Job job = *cluster_->GetJob(client.id);
    ++tally_[v1::State_Name(job.state())];
    int unended = 0;
    const auto events = *store_.ListEvents(client.id, 0, 10'000);
    for (const v1::Event& event : events.items) {
      ++tally_[v1::Event::Kind_Name(event.kind())];
      if (event.text().starts_with("it makes room")) ++tally_["preemptions"];
      if (event.kind() > v1::Event::JOB_ENDED) continue;
      unended += event.kind() == v1::Event::JOB_ENDED ? -1 : 1;
      Require(unended == 0 || unended == 1, "a job ends once each time that it is queued");
    }
    for (int index = 0; index < job.runs_size(); ++index) {
      const v1::Run& run = job.runs(index);
      Require(run.state() != v1::FAILED || client.may_fail ||
                  run.failed_attempts() == run.spec().max_attempts(),
              "a run is retried up to max_attempts");
      const auto metrics = store_.ListMetrics(client.id, index, 0, 100)->items;
      for (int step = 1; step <= std::ssize(metrics); ++step) {
        Require(
            metrics[step - 1].step() == step &&
                metrics[step - 1].tokens() == static_cast<int64_t>(Undisturbed(job.seed(), step)),
            "metrics have each step once");
      }
      if (run.state() != v1::SUCCEEDED) continue;
      const int steps = run.spec().steps();
      Require(std::ssize(metrics) == steps &&
                  std::stoull(run.fingerprint(), nullptr, 16) == Undisturbed(job.seed(), steps),
              "a run ends with the undisturbed run's weights");
    }
  }

  std::mt19937_64 random_;
  Database& database_;
  JobStore store_;
  Tally& tally_;
  SimulatedPremises premises_;
  std::optional<Cluster> cluster_;
  absl::Time now_ = absl::UnixEpoch() + absl::Hours(1000);
  std::vector<Worker> workers_;
  std::vector<Client> clients_;
  std::vector<v1::ReportAttemptRequest> delayed_;
  std::vector<Cluster::Session> broken_;
  std::set<std::string> met_;
  std::set<std::pair<std::string, std::string>> started_;
  std::array<bool, kFaults> allowed_ = {};
  int64_t checked_changes_ = -1;
  bool is_stormy_ = true;
  bool is_dead_ = false;
  bool is_full_ = false;
  bool is_blameless_ = true;
};

}  // namespace

void Simulate(uint64_t seed, Database& database, Tally& tally) {
  Simulation(seed, database, tally).Run();
}

}  // namespace lockstep
