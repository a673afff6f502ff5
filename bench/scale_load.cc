// Puts a coordinator under load for scale.py. It simulates workers, fills the database with
// finished jobs, keeps a queue of running ones, watches them, and times GetJob. Meanwhile it may
// run two long comparisons, and delete them. It prints its figures as JSON.
#include <algorithm>
#include <future>
#include <iostream>
#include <list>
#include <random>

#include "absl/log/check.h"
#include "absl/log/initialize.h"
#include "absl/strings/match.h"
#include "bench/scale_worker.h"
#include "common/io/json.h"
#include "common/net/flags.h"
#include "common/net/lease.h"
#include "common/net/rpc.h"
#include "common/spec/job_state.h"
#include "google/protobuf/text_format.h"
#include "lockstep/v1/job_service.grpc.pb.h"

namespace lockstep {
namespace {

using JobStub = v1::JobService::Stub;

constexpr int kWorkersInAJob = 4;

struct Options {
  Access client;
  std::string worker_token_file;
  int workers = 0;
  int jobs = 0;
  int watchers = 0;
  int seconds = 0;
  int compared_steps = 0;
  std::string state_folder;
};

class Load {
 public:
  explicit Load(Options options)
      : options_(std::move(options)), stub_(OpenChannel(options_.client).value()) {}

  Json Run() {
    AddWorkers(1);
    for (int index = 0; index < options_.jobs; ++index) {
      // Waiting for an earlier job keeps the queue at twice the one worker's slots.
      if (index >= 2 * SimulatedWorker::kSlots)
        Await(stub_, stored_[index - 2 * SimulatedWorker::kSlots]);
      stored_.push_back(Submit(1, 10, /*is_instant=*/true));
    }
    Await(stub_, stored_.back());
    AddWorkers(options_.workers - 1);
    std::future<Json> compared =
        std::async(std::launch::async, &Load::Compare, this, StoredBytes(), SubmitComparisons());
    const int running = options_.workers / kWorkersInAJob;
    // Half of these jobs fill the workers, and the other half waits.
    for (int index = 0; index < 2 * running; ++index) SubmitLong();
    for (int index = 0; index < options_.watchers; ++index)
      std::thread(&Load::Watch, this, index).detach();
    std::thread(&Load::Replenish, this, 2 * running).detach();

    std::vector<double> times = TimeGetJob();
    while (compared.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      std::ranges::copy(TimeGetJob(), std::back_inserter(times));
    std::ranges::sort(times);
    const auto percentile = [&](size_t percent) {
      return times[(times.size() - 1) * percent / 100];
    };
    const v1::ListWorkersResponse list = Call(stub_, &JobStub::ListWorkers, {}).value();
    int busy = 0;
    for (const v1::Worker& worker : list.workers()) busy += worker.busy_slots();
    return {{"calls", times.size()},          {"median_ms", percentile(50)},
            {"p99_ms", percentile(99)},       {"most_ms", times.back()},
            {"lapses", lapses_.load()},       {"updates", updates_.load()},
            {"workers", list.workers_size()}, {"busy_slots", busy},
            {"compared", compared.get()}};
  }

 private:
  void AddWorkers(int count) {
    Access access = options_.client;
    access.token_file = options_.worker_token_file;
    for (int index = 0; index < count; ++index)
      workers_.emplace_back(access, absl::StrCat("node-", workers_.size()), lapses_);
  }

  static v1::CreateJobRequest JobOf(int ranks, int steps, bool is_instant) {
    v1::CreateJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec();
    CHECK(google::protobuf::TextFormat::ParseFromString(
        R"pb(model { layers { linear { in_features: 64 out_features: 64 } } }
             loss { mse {} }
             data { synthetic { samples: 4096 shape: 64 } }
             optimizer { adamw { lr: 0.001 } }
             batch_size: 64)pb",
        &spec));
    spec.set_steps(steps);
    spec.mutable_mesh()->set_shard(ranks);
    if (is_instant) (*spec.mutable_labels())[SimulatedWorker::kInstantJob] = "";
    return request;
  }

  std::string Submit(int ranks, int steps, bool is_instant) {
    return Call(stub_, &JobStub::CreateJob, JobOf(ranks, steps, is_instant)).value().id();
  }

  // The first comparison's runs agree. Those of the second differ from their last step but two.
  std::vector<std::string> SubmitComparisons() {
    std::vector<std::string> ids;
    for (const bool is_faulty : {false, true}) {
      if (options_.compared_steps == 0) break;
      v1::CreateJobRequest request = JobOf(1, options_.compared_steps, /*is_instant=*/true);
      v1::JobSpec& spec = *request.mutable_spec();
      spec.clear_mesh();
      spec.mutable_compare()->add_candidates()->mutable_mesh()->set_shard(SimulatedWorker::kSlots);
      if (is_faulty)
        (*spec.mutable_labels())[SimulatedWorker::kFaultyStep] = absl::StrCat(spec.steps() - 2);
      ids.push_back(Call(stub_, &JobStub::CreateJob, request).value().id());
    }
    return ids;
  }

  // Waits for the comparisons, checks their verdicts, and deletes them.
  Json Compare(int64_t bytes_before, const std::vector<std::string>& ids) {
    if (ids.empty()) return nullptr;
    const absl::Time start = SteadyNow();
    const v1::Job agreed = Await(stub_, ids[0]);
    const v1::Job differed = Await(stub_, ids[1]);
    const absl::Time judged = SteadyNow();
    CHECK_EQ(agreed.verdict(), v1::IDENTICAL);
    CHECK_EQ(differed.verdict(), v1::DIVERGED);
    const v1::Difference& difference = differed.runs(1).first_difference();
    CHECK_EQ(difference.step(), options_.compared_steps - 2);
    CHECK(absl::StrContains(difference.tensor(), absl::StrCat(SimulatedWorker::kFaultyTensor)));
    // The janitor removes the spooled steps of a job within a second of its end.
    absl::SleepFor(absl::Seconds(2));

    const int64_t bytes = StoredBytes();
    const absl::Time deleting = SteadyNow();
    for (const std::string& id : ids) {
      v1::DeleteJobRequest request;
      request.set_id(id);
      CHECK_OK(Call(stub_, &JobStub::DeleteJob, request).status());
    }
    return {{"seconds", absl::ToDoubleSeconds(judged - start)},
            {"deleting_seconds", absl::ToDoubleSeconds(SteadyNow() - deleting)},
            {"bytes", bytes - bytes_before},
            {"freed_bytes", bytes - StoredBytes()}};
  }

  // The size of all files in the coordinator's state folder.
  int64_t StoredBytes() const {
    int64_t bytes = 0;
    std::vector<Path> folders = {options_.state_folder};
    // Files come and go meanwhile, which would end a recursive iterator early.
    for (std::error_code gone; !folders.empty();) {
      const Path folder = std::exchange(folders.back(), {});
      folders.pop_back();
      for (const auto& entry : std::filesystem::directory_iterator(folder, gone)) {
        if (entry.is_directory(gone)) folders.push_back(entry.path());
        bytes += std::max<int64_t>(static_cast<int64_t>(entry.file_size(gone)), 0);
      }
    }
    return bytes;
  }
  void SubmitLong() {
    const int steps = 1 + static_cast<int>(lengths_() % 120);
    Submit(kWorkersInAJob * SimulatedWorker::kSlots, steps, /*is_instant=*/false);
  }

  // Keeps `count` jobs unfinished.
  void Replenish(int count) {
    for (;; absl::SleepFor(absl::Seconds(1))) {
      v1::ListJobsRequest request;
      request.add_states(v1::QUEUED);
      request.add_states(v1::RUNNING);
      int unfinished = 0;
      std::vector<std::string> running;
      do {
        const v1::ListJobsResponse page = Call(stub_, &JobStub::ListJobs, request).value();
        unfinished += page.jobs_size();
        for (const v1::Job& job : page.jobs()) {
          if (job.state() == v1::RUNNING) running.push_back(job.id());
        }
        request.set_page_token(page.next_page_token());
      } while (!request.page_token().empty());
      for (; unfinished < count; ++unfinished) SubmitLong();
      const absl::MutexLock lock(mutex_);
      if (!running.empty()) running_ = std::move(running);
    }
  }

  std::string AnyRunning(std::mt19937& random) {
    const auto has_any = [&] { return !running_.empty(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&has_any));
    return running_[random() % running_.size()];
  }

  static v1::Job Await(JobStub& stub, const std::string& id, std::atomic<int>* updates = nullptr) {
    v1::WatchJobRequest request;
    request.set_id(id);
    grpc::ClientContext context;
    const auto reader = stub.WatchJob(&context, request);
    v1::Job job;
    while (reader->Read(&job)) {
      if (updates != nullptr) ++*updates;
    }
    CHECK_OK(FromRpc(reader->Finish()));
    CHECK_EQ(job.state(), v1::SUCCEEDED) << job.error();
    return job;
  }

  void Watch(int seed) {
    JobStub stub(OpenChannel(options_.client).value());
    for (std::mt19937 random(seed);; absl::SleepFor(absl::Milliseconds(100)))
      Await(stub, AnyRunning(random), &updates_);
  }

  // Makes 100 calls a second, for running and finished jobs in turn, and returns their
  // milliseconds. Each is timed from when it was due, so that a stall counts for every call that it
  // delays.
  std::vector<double> TimeGetJob() {
    constexpr int kCallers = 10;
    constexpr int kCallsASecond = 100;
    std::mt19937 first(options_.jobs);
    AnyRunning(first);
    std::vector<double> times(static_cast<size_t>(options_.seconds) * kCallsASecond);
    const absl::Time start = SteadyNow() + absl::Seconds(1);
    std::vector<std::jthread> callers;
    callers.reserve(kCallers);
    for (int caller = 0; caller < kCallers; ++caller) {
      callers.emplace_back([&, caller] {
        std::mt19937 random(caller);
        for (size_t index = caller; index < times.size(); index += kCallers) {
          v1::GetJobRequest request;
          request.set_id(index % 2 == 0 ? AnyRunning(random) : stored_[random() % stored_.size()]);
          const absl::Time due = start + absl::Seconds(index) / kCallsASecond;
          absl::SleepFor(due - SteadyNow());
          CHECK_OK(Call(stub_, &JobStub::GetJob, request).status());
          times[index] = absl::ToDoubleMilliseconds(SteadyNow() - due);
        }
      });
    }
    callers.clear();
    return times;
  }

  const Options options_;
  JobStub stub_;
  std::list<SimulatedWorker> workers_;
  std::vector<std::string> stored_;
  std::minstd_rand lengths_{static_cast<unsigned>(options_.jobs)};
  std::atomic<int> lapses_ = 0;
  std::atomic<int> updates_ = 0;
  absl::Mutex mutex_;
  std::vector<std::string> running_;
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  CLI::App app("Loads a coordinator; see scale.py.");
  lockstep::Options options;
  lockstep::AddAccessFlags(app, options.client, "HOST:PORT")->required();
  app.add_option("--worker-token-file", options.worker_token_file)->required();
  app.add_option("--workers", options.workers)->required()->check(CLI::Range(4, 1000));
  app.add_option("--jobs", options.jobs)->required()->check(CLI::PositiveNumber);
  app.add_option("--watchers", options.watchers)->required();
  app.add_option("--seconds", options.seconds)->required()->check(CLI::PositiveNumber);
  app.add_option("--compared-steps", options.compared_steps)->required();
  app.add_option("--state-dir", options.state_folder)->required();
  CLI11_PARSE(app, argc, argv);
  absl::InitializeLog();
  lockstep::AllowManyOpenFiles();
  lockstep::Load load(options);
  std::cout << load.Run() << '\n' << std::flush;
  // The load's threads never end, so it must not be destroyed.
  std::_Exit(0);
}
