#include "display/overview.h"

#include "absl/strings/ascii.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "display/cluster_text.h"
#include "display/format.h"
#include "display/html.h"
#include "display/units.h"

namespace lockstep {
namespace {

std::string Section(const char* id, std::string_view title, std::string_view heading,
                    const std::string& rows) {
  if (rows.empty()) return Element("h2", title) + Element("p", "None.", "quiet");
  return absl::StrCat(Element("h2", title), R"(<div class="wide"><table id=")", id, R"("><tr>)",
                      heading, rows, "</table></div>");
}

std::string StartRow(const v1::Job& job) {
  const std::string state =
      job.verdict() ? v1::Verdict_Name(job.verdict()) : v1::State_Name(job.state());
  return absl::StrCat("<tr><td>", Link("jobs/" + job.id(), job.id()), Element("td", job.name()),
                      Element("td", job.team()), Element("td", job.submitter()),
                      Element("td", state, state));
}

std::string Activity(const v1::Job& job) {
  for (const auto* runs : {&job.runs(), &job.probes()}) {
    for (const v1::Run& run : *runs) {
      if (run.state() != v1::RUNNING) continue;
      return absl::StrCat(job.runs_size() > 1 ? run.name() + ": " : "", "step ", run.step(), " of ",
                          run.spec().steps(), " on ", MeshText(MeshOf(run)));
    }
  }
  return "waits: " + WaitingReason(job);
}

std::string Workers(const std::vector<v1::Worker>& workers) {
  const std::vector<Row> table = WorkerRows(workers);
  std::string heading;
  std::string rows;
  for (const std::string& title : table[0])
    heading += Element("th", title[0] + absl::AsciiStrToLower(title.substr(1)));
  for (const Row& row : std::span(table).subspan(1)) {
    rows += "<tr>";
    for (const std::string& cell : row)
      rows += Element("td", cell, &cell == &row.back() ? "long" : "");
  }
  return Section("workers", "Workers", heading, rows);
}

}  // namespace

std::string OverviewPage(const Overview& overview) {
  constexpr std::string_view kJobHeading = "<th>Job<th>Name<th>Team<th>By<th>State";
  int slots = 0;
  int busy = 0;
  for (const v1::Worker& worker : overview.workers) {
    slots += worker.slots();
    busy += worker.busy_slots();
  }
  std::string queue;
  for (const v1::Job& job : overview.queue) {
    absl::StrAppend(&queue, StartRow(job), Element("td", absl::StrCat(job.spec().priority())),
                    Element("td", Activity(job), "long"));
  }
  std::string finished;
  for (const v1::Job& job : overview.finished) {
    absl::StrAppend(&finished, StartRow(job), Element("td", TimeText(job.end_time())),
                    Element("td", job.error(), "long"));
  }
  const int64_t hidden = overview.unfinished - std::ssize(overview.queue);
  return absl::StrCat(
      kPageHead, kRefresh, Element("title", "Lockstep"), Element("h1", "Lockstep"),
      Element("p",
              absl::StrCat(busy, " of ", slots, " slots are busy · the jobs of ",
                           overview.team.empty() ? "all teams" : "team " + overview.team),
              "quiet"),
      Section("queue", "Queue", absl::StrCat(kJobHeading, "<th>Priority<th>Now"), queue),
      hidden > 0 ? Element("p", absl::StrCat("and ", hidden, " more"), "quiet") : "",
      Workers(overview.workers),
      Section("finished", "Finished", absl::StrCat(kJobHeading, "<th>Ended<th>"), finished),
      overview.older.empty() ? "" : "<p>" + Link(overview.older, "Older"), "\n</html>\n");
}

}  // namespace lockstep
