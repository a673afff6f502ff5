#include "coordinator/api/pages.h"

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/net/address.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/metrics.h"
#include "coordinator/api/visible_jobs.h"
#include "coordinator/verdict/probes.h"
#include "display/overview.h"
#include "display/report.h"

namespace lockstep {
namespace {

class StoredResults final : public ReportSource {
 public:
  StoredResults(const VisibleJobs& jobs, ResultStore& store) : jobs_(jobs), store_(store) {}

  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& id,
                                                  const std::string& run) override {
    ASSIGN_OR_RETURN(const int index, jobs_.FindRun(id, run));
    v1::ListMetricsResponse all;
    ListPage<v1::StepMetrics> page;
    do {
      ASSIGN_OR_RETURN(page, store_.ListMetrics(id, index, page.cursor, 1000));
      all.mutable_metrics()->Add(page.items.begin(), page.items.end());
    } while (page.more);
    return all;
  }

  absl::StatusOr<v1::MemoryProfile> Memory(const std::string& id, const std::string& run,
                                           int stage) override {
    return jobs_.Memory(id, run, stage);
  }

  absl::StatusOr<v1::Distances> Distances(const std::string& id, const std::string& run,
                                          bool of_twins) override {
    return jobs_.Distances(id, run, of_twins);
  }

 private:
  const VisibleJobs& jobs_;
  ResultStore& store_;
};

// Returns the secret in a Basic or Bearer Authorization header, or "" if it has none.
std::string SecretOf(std::string_view authorization) {
  constexpr std::string_view kBasic = "Basic ";
  std::string login;
  if (!absl::StartsWithIgnoreCase(authorization, kBasic))
    return std::string(BearerOf(authorization));
  if (!absl::Base64Unescape(authorization.substr(kBasic.size()), &login)) return "";
  return std::string(absl::StripAsciiWhitespace(login.substr(login.find(':') + 1)));
}

bool NamesThisHost(const std::string& header) {
  const absl::StatusOr<HostPort> address = ParseHostPort("", header);
  const std::string host = address.ok() ? address->host : header;
  return host == "localhost" || host == "::1" || host == "[::1]" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
}

// Returns the first unfinished jobs that the caller may see, and counts all of them in `count`.
std::vector<v1::Job> Queue(const std::list<ActiveJob>& jobs, const Caller& caller, int& count) {
  constexpr int kMostShown = 200;
  std::vector<v1::Job> shown;
  for (const ActiveJob& active : jobs) {
    if (caller.MaySee(active.job.team()) && ++count <= kMostShown)
      shown.push_back(PublicView(active.job));
  }
  return shown;
}

absl::StatusOr<std::string> FrontPage(const HttpServer::Request& request, const Caller& caller,
                                      Components& components) {
  int64_t cursor = 0;
  if (const auto given = request.query.find("before");
      given != request.query.end() && !absl::SimpleAtoi(given->second, &cursor))
    return BadInput("before is not from one of this page's links");
  v1::ListJobsRequest finished;
  for (const v1::State state : {v1::SUCCEEDED, v1::FAILED, v1::CANCELLED})
    finished.add_states(state);
  ASSIGN_OR_RETURN(auto page, VisibleJobs(components, caller).List(finished, cursor, 50));
  Overview overview;
  overview.team = caller.team();
  overview.queue = Queue(components.cluster->unfinished_jobs(), caller, overview.unfinished);
  overview.workers = components.cluster->admin_requests().ListWorkers();
  overview.finished = std::move(page.items);
  if (page.more) overview.older = absl::StrCat("?before=", page.cursor);
  return OverviewPage(overview);
}

absl::StatusOr<HttpServer::Response> Answer(const HttpServer::Request& request,
                                            Components& components,
                                            const prometheus::Registry& calls) {
  const bool is_scrape = request.path == "/metrics";
  ASSIGN_OR_RETURN(const Caller caller, components.access.Authorize(
                                            SecretOf(request.authorization),
                                            is_scrape ? Permission::kMonitor : Permission::kRead));
  if (is_scrape) return MetricsPage(components, calls);
  HttpServer::Response page = {.body = "", .type = "text/html; charset=utf-8"};
  if (std::string_view id = request.path; absl::ConsumePrefix(&id, "/jobs/")) {
    const VisibleJobs jobs(components, caller);
    ASSIGN_OR_RETURN(const v1::Job job, jobs.Get(std::string(id)));
    StoredResults results(jobs, components.stores.results());
    ASSIGN_OR_RETURN(page.body, ReportPage(results, job, /*is_served=*/true));
  } else if (request.path == "/") {
    ASSIGN_OR_RETURN(page.body, FrontPage(request, caller, components));
  } else {
    return absl::NotFoundError("there are /, /jobs/ID, /metrics, /healthz and /readyz");
  }
  return page;
}

}  // namespace

HttpServer::Response AnswerPage(const HttpServer::Request& request, Components& components,
                                const prometheus::Registry& calls, bool is_local) {
  if (is_local && !NamesThisHost(request.host))
    return {403, "without tokens, these pages answer only to localhost\n"};
  absl::StatusOr<HttpServer::Response> page = Answer(request, components, calls);
  if (page.ok()) return *std::move(page);
  const std::string text = absl::StrCat(page.status().message(), "\n");
  switch (page.status().code()) {
    case absl::StatusCode::kUnauthenticated:
      return {
          .status = 401,
          .body = "give a valid token, as the password with any user name or as a Bearer token\n",
          .headers = {
              {"WWW-Authenticate", R"(Basic realm="Lockstep: the password is your token")"}}};
    case absl::StatusCode::kPermissionDenied:
      return {403, text};
    case absl::StatusCode::kNotFound:
      return {404, text};
    case absl::StatusCode::kInvalidArgument:
      return {400, text};
    case absl::StatusCode::kResourceExhausted:
      return {429, text};
    default:
      return {500, text};
  }
}

}  // namespace lockstep
