#include "display/report.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "absl/strings/str_join.h"
#include "common/spec/job_state.h"
#include "common/spec/operator_text.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "display/charts.h"
#include "display/format.h"
#include "display/html.h"
#include "display/units.h"

namespace lockstep {
namespace {

std::string Key(int run) {
  return absl::StrCat(R"(<span class="key" style="background:)", ColourOfRun(run), R"("></span>)");
}

// The first colour, grey, is kept for a comparison's reference or a fork's parent.
int ColourIndex(const v1::Job& job, int run) {
  return run + (IsSweep(job) || job.has_origin() ? 1 : 0);
}

// `lockstep check` gives its result as a job that was never submitted, and that ran on no mesh.
bool IsCheck(const v1::Job& job) { return job.id().empty(); }

std::string Sentence(const v1::Job& job) {
  if (!job.error().empty()) return job.error();
  const v1::Run& worst = *std::ranges::max_element(job.runs(), {}, &v1::Run::verdict);
  int covered = IsCheck(job) ? worst.step() : INT_MAX;
  double fault = 0;
  for (const v1::Run& run : job.runs()) {
    const v1::Twin& twin = run.twin();
    if (run.has_twin())
      covered = std::min(
          covered, twin.single_steps().empty() ? twin.steps() : *twin.single_steps().rbegin());
    fault = std::max(fault, run.smallest_visible_fault());
  }
  switch (job.verdict()) {
    case v1::IDENTICAL:
      return absl::StrCat("every candidate has the reference's bits in all ", worst.step(),
                          " steps.");
    case v1::EQUIVALENT:
      return absl::StrCat(
          "the runs differ by rounding alone, as far as step ", covered, " shows in fp64.",
          fault > 0 ? absl::StrFormat(" A fault of %.1e would have shown.", fault) : "");
    case v1::INCONCLUSIVE:
      if (IsCheck(job)) return "the script could not be judged, for the reason below.";
      if (worst.first_difference().pattern())
        return absl::StrCat(worst.name(), " cannot be judged. ",
                            worst.first_difference().explanation());
      return absl::StrCat("no fault was found in ", worst.name(), ", and none could be ruled out.");
    case v1::DIVERGED:
      return absl::StrCat(worst.name(), " ", DifferenceText(worst.first_difference()), ".");
    default:
      if (!WaitingReason(job).empty()) return "it waits: " + WaitingReason(job);
      if (IsSweep(job)) {
        return absl::StrCat(std::ranges::count(job.runs(), v1::SUCCEEDED, &v1::Run::state), " of ",
                            job.runs_size(), " runs have finished.");
      }
      return absl::StrCat(job.runs(0).name(), " has taken ", job.runs(0).step(), " steps.");
  }
}

std::string Heading(const v1::Job& job) {
  const std::string title = job.name().empty() ? job.id() : job.name();
  const std::string outcome =
      job.verdict() ? v1::Verdict_Name(job.verdict()) : v1::State_Name(job.state());
  const std::string subtitle =
      IsCheck(job) ? absl::StrCat("lockstep check · ", job.runs(0).step(), " steps")
                   : absl::StrCat(job.id(), " · seed ", job.seed(), " · ", job.runs(0).numerics());
  std::string html =
      absl::StrCat(Element("title", absl::StrCat(title, ": ", outcome)), Element("h1", title),
                   Element("p", subtitle, "quiet"), R"(<p id="verdict" class=")", outcome, R"(">)",
                   Element("b", outcome + ": "), Element("span", Sentence(job)), "</p>");
  if (job.has_origin()) html += Element("p", "This job is " + OriginText(job.origin()) + ".");
  for (const std::string& warning : job.warnings())
    html += Element("p", "Warning: " + warning, "quiet");
  return html;
}

std::string RunsTable(const v1::Job& job) {
  std::string html =
      R"(<div class="wide"><table><tr><th>Run<th>Mesh<th>Cut<th>Precision<th>Steps<th>Step time<th>Memory<th>Result)";
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    const bool is_ours = !run.spec().has_recorded();
    const bool has_figures = is_ours && run.state() == v1::SUCCEEDED;
    const std::string result =
        run.verdict() ? v1::Verdict_Name(run.verdict()) : v1::State_Name(run.state());
    absl::StrAppend(&html, "<tr><td>", Key(ColourIndex(job, index)), Escaped(run.name()), "</td>");
    for (const std::string& cell :
         {is_ours ? MeshText(MeshOf(run)) : "recorded", is_ours ? CutText(run.spec().cut()) : "",
          PrecisionText(run.has_recording() ? run.recording().precision() : run.spec().precision()),
          absl::StrCat(run.step()), has_figures ? MillisecondsText(run.median_step_seconds()) : "",
          has_figures ? BytesText(run.peak_memory_bytes()) : ""})
      html += Element("td", cell);
    html += Element("td", result, result);
  }
  return html + "</table></div>";
}

std::string DifferenceList(const v1::Difference& difference) {
  std::string html = "<dl>";
  const auto add = [&](const char* term, const std::string& text) {
    if (!text.empty()) absl::StrAppend(&html, Element("dt", term), Element("dd", text));
  };
  add("First difference",
      absl::StrCat("step ", difference.step(), ", ", v1::Phase_Name(difference.phase()),
                   difference.tensor().empty() ? "" : ", ", difference.tensor()));
  if (difference.has_operator_()) add("Operator", OperatorText(difference.operator_()));
  if (difference.has_rank()) add("First rank", absl::StrCat(difference.rank()));
  if (difference.has_ratio()) add("Norm ratio", absl::StrFormat("%.9g", difference.ratio()));
  if (difference.has_distance()) add("Distance", absl::StrFormat("%.2g", difference.distance()));
  add("Where to look", difference.explanation());
  return html + "</dl>";
}

absl::StatusOr<std::string> Candidate(ReportSource& source, const v1::Job& job,
                                      const v1::Run& run) {
  std::string html = absl::StrCat(
      "<h2>", Escaped(run.name()), ": ",
      Element("span", v1::Verdict_Name(run.verdict()), v1::Verdict_Name(run.verdict())), "</h2>",
      Element("p", run.verdict_reason()));
  if (run.has_first_difference()) html += DifferenceList(run.first_difference());
  if (run.state() == v1::FAILED) html += Element("p", "The run failed: " + run.interruption());
  const bool is_of_twins = run.has_twin() && run.verdict() == v1::DIVERGED;
  for (const bool of_twins : {true, false}) {
    if (of_twins && !run.has_twin()) continue;
    ASSIGN_OR_RETURN(const v1::Distances table, source.Distances(job.id(), run.name(), of_twins));
    const std::string title = absl::StrCat(
        table.are_lower_bounds() ? "Least relative distance from the reference, by the norms"
                                 : "Relative distance from the reference",
        of_twins         ? ", in fp64"
        : run.has_twin() ? ", in the job's own precision, which is not judged"
                         : "");
    html +=
        HeatMap(title, table, of_twins == is_of_twins ? run.first_difference() : v1::Difference());
  }
  if (run.verdict() == v1::EQUIVALENT) {
    html +=
        Element("p",
                IsCheck(job) ? "A check cannot see a fault in the model's own code, or one that "
                               "begins after its last step."
                             : "A twin cannot see a fault that exists only in low precision, or "
                               "only in steps that it did not take.",
                "quiet");
  }
  return html;
}

// The metrics of a job's runs, with one series for each run in each list.
struct Curves {
  void Add(int colour, const std::string& name, const v1::ListMetricsResponse& list,
           int last_step) {
    absl::StrAppend(&keys, Key(colour), Escaped(name), " &emsp;");
    for (auto* all : {&losses, &held_out, &accuracies, &rates, &norms, &times, &imbalances})
      all->push_back({colour, name});
    const v1::StepMetrics* loaded = nullptr;
    for (const v1::StepMetrics& row : list.metrics()) {
      if (row.step() > last_step) break;
      if (row.has_loss()) losses.back().points.emplace_back(row.step(), row.loss());
      // A script's trace has none of the other numbers.
      if (!row.has_grad_norm()) continue;
      if (row.has_val_loss()) held_out.back().points.emplace_back(row.step(), row.val_loss());
      if (row.has_val_accuracy())
        accuracies.back().points.emplace_back(row.step(), row.val_accuracy());
      if (row.has_expert_imbalance())
        imbalances.back().points.emplace_back(row.step(), row.expert_imbalance());
      if (!row.expert_loads().empty()) loaded = &row;
      rates.back().points.emplace_back(row.step(), row.lr());
      norms.back().points.emplace_back(row.step(), row.grad_norm());
      if (row.step_seconds() > 0)
        times.back().points.emplace_back(row.step(), 1e3 * row.step_seconds());
    }
    // The runs of a comparison mostly have the same loads, and one map of those is enough.
    if (loaded == nullptr || !drawn.insert(LoadMap("", *loaded)).second) return;
    load_maps += LoadMap(
        absl::StrCat("Tokens of each expert in step ", loaded->step(), " of ", name), *loaded);
  }

  std::string keys;
  std::vector<Series> losses, held_out, accuracies, rates, norms, times, imbalances;
  std::string load_maps;
  std::set<std::string> drawn;
};

// A fork's curves begin with those of its parent, for as long as that job exists.
absl::StatusOr<Curves> CurvesOf(ReportSource& source, const v1::Job& job) {
  Curves curves;
  if (job.has_origin()) {
    const v1::Origin& origin = job.origin();
    const auto list = source.Metrics(origin.job(), origin.run());
    if (!absl::IsNotFound(list.status())) RETURN_IF_ERROR(list.status());
    if (list.ok()) curves.Add(0, "the parent, " + origin.job(), *list, origin.step());
  }
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    if (run.spec().has_recorded() && !run.latest().has_loss()) continue;
    ASSIGN_OR_RETURN(const v1::ListMetricsResponse list, source.Metrics(job.id(), run.name()));
    curves.Add(ColourIndex(job, index), run.name(), list, INT_MAX);
  }
  return curves;
}

// A run that blows up would flatten all other curves, so the chart ends at three times the highest
// first loss.
std::string SweepLossChart(const std::string& title, std::vector<Series> all, double first_loss) {
  const double ceiling = first_loss > 0 ? 3 * first_loss : INFINITY;
  bool is_cut = false;
  for (Series& series : all) {
    for (auto& [step, loss] : series.points) {
      is_cut = is_cut || loss > ceiling;
      loss = std::min(loss, ceiling);
    }
  }
  return LineChart(title + (is_cut ? absl::StrFormat(", cut off at %.3g", ceiling) : ""), "step",
                   all, /*may_coincide=*/false);
}

std::string SweepTable(const v1::Job& job, const Curves& curves) {
  std::string html =
      R"(<div class="wide"><table id="sweep"><tr><th>Run<th>Steps<th>Last loss)"
      "<th>Last validation loss<th>Lowest validation loss<th>Last accuracy<th>Result";
  const auto last = [](const Series& series) {
    return series.points.empty() ? "" : absl::StrFormat("%.4f", series.points.back().second);
  };
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    const size_t at = curves.losses.size() - job.runs_size() + index;
    const auto& held_out = curves.held_out[at].points;
    const auto low = std::ranges::min_element(held_out, {}, &std::pair<double, double>::second);
    absl::StrAppend(&html, "<tr><td>", Key(ColourIndex(job, index)), Escaped(run.name()), "</td>");
    for (const std::string& cell :
         {absl::StrCat(run.step()), last(curves.losses[at]), last(curves.held_out[at]),
          held_out.empty() ? "" : absl::StrFormat("%.4f at step %.0f", low->second, low->first),
          last(curves.accuracies[at])})
      html += Element("td", cell);
    html += Element("td", v1::State_Name(run.state()), v1::State_Name(run.state()));
  }
  html += "</table></div>";
  for (const v1::Run& run : job.runs()) {
    if (run.state() == v1::FAILED)
      html += Element("p", absl::StrCat(run.name(), " failed: ", run.interruption()), "quiet");
  }
  return html;
}

std::string SweepOpening(const v1::Job& job, const Curves& curves) {
  double first_loss = 0;
  for (const Series& series : curves.losses) {
    if (!series.points.empty()) first_loss = std::max(first_loss, series.points[0].second);
  }
  return absl::StrCat(
      "<p>", curves.keys, R"(</p><div class="charts">)",
      SweepLossChart("Loss", curves.losses, first_loss),
      SweepLossChart("Validation loss", curves.held_out, first_loss),
      LineChart("Validation accuracy", "step", curves.accuracies, /*may_coincide=*/false),
      LineChart("Learning rate", "step", curves.rates, /*may_coincide=*/false), "</div>",
      SweepTable(job, curves), "<h2>Runs</h2>");
}

absl::StatusOr<std::string> Charts(ReportSource& source, const v1::Job& job, const Curves& curves) {
  std::vector<Series> memory;
  std::string largest;
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    if (run.spec().has_recorded()) continue;
    for (int stage = 0; stage < MeshOf(run).pipeline(); ++stage) {
      const absl::StatusOr<v1::MemoryProfile> profile = source.Memory(job.id(), run.name(), stage);
      if (absl::IsFailedPrecondition(profile.status())) continue;
      RETURN_IF_ERROR(profile.status());
      const std::string name = absl::StrCat(
          run.name(), MeshOf(run).pipeline() > 1 ? absl::StrCat(", stage ", stage) : "");
      auto& points = memory.emplace_back(Series{ColourIndex(job, index), name}).points;
      for (const auto& record : profile->records())
        points.emplace_back(points.size() + 1,
                            static_cast<double>(record.allocated_bytes()) / (1 << 20));
      absl::StrAppend(&largest, "<details>", Element("summary", "Memory by layer: " + name),
                      R"(<div class="wide">)", Element("pre", MemoryText(*profile)),
                      "</div></details>");
    }
  }
  const auto chart = [&](const char* title, const std::vector<Series>& all) {
    return LineChart(title, "step", all, IsComparison(job));
  };
  std::string charts = chart("Gradient norm", curves.norms);
  if (!IsSweep(job)) {
    charts = absl::StrCat(
        chart("Loss", curves.losses), charts, chart("Validation loss", curves.held_out),
        chart("Validation accuracy", curves.accuracies),
        job.has_origin() || IsCheck(job) ? chart("Learning rate", curves.rates) : "");
  }
  return absl::StrCat("<h2>Training</h2><p>", curves.keys, R"(</p><div class="charts">)", charts,
                      chart("Load of the busiest expert, relative to the mean", curves.imbalances),
                      chart("Step time, ms", curves.times),
                      LineChart("Memory in tensors after each layer, MiB",
                                "layers forward, and then backward", memory, IsComparison(job)),
                      "</div>", curves.load_maps, largest);
}

std::string Meshes(const v1::Job& job) {
  constexpr int kMostRanks = 256;
  std::string html = "<h2>Meshes</h2>";
  for (const v1::Run& run : job.runs()) {
    if (run.spec().has_recorded() || run.rank_workers().empty()) continue;
    absl::StrAppend(&html, Element("h3", absl::StrCat(run.name(), ": ", MeshText(MeshOf(run)))),
                    R"(<div class="mesh">)");
    for (int rank = 0; rank < std::min(run.rank_workers_size(), kMostRanks); ++rank) {
      std::vector<std::string> place;
      int stride = RankCount(MeshOf(run));
      for (const auto& [axis, size] : AxesOf(MeshOf(run))) {
        stride /= size;
        if (size > 1) place.push_back(absl::StrCat(axis, " ", rank / stride % size));
      }
      place.push_back("on " + run.rank_workers(rank));
      const bool is_suspect = run.first_difference().has_rank() &&
                              run.first_difference().rank() == rank &&
                              (run.first_difference().pattern() == v1::Difference::ONE_SHARD ||
                               run.first_difference().pattern() == v1::Difference::NOT_REPRODUCED);
      absl::StrAppend(&html, R"(<div class="rank)", is_suspect ? " suspect" : "", R"(">)",
                      Element("b", absl::StrCat("rank ", rank)), " ",
                      Element("span", absl::StrJoin(place, ", "), "quiet"), "</div>");
    }
    if (run.rank_workers_size() > kMostRanks)
      absl::StrAppend(&html, "and ", run.rank_workers_size() - kMostRanks, " more");
    html += "</div>";
  }
  return html;
}

}  // namespace

absl::StatusOr<std::string> ReportPage(ReportSource& source, const v1::Job& job, bool is_served) {
  ASSIGN_OR_RETURN(const Curves curves, CurvesOf(source, job));
  std::string html = absl::StrCat(
      kPageHead, is_served && !IsFinal(job.state()) ? kRefresh : "", Heading(job),
      is_served ? "<p>" + Link("..", "All jobs") + "</p>" : "",
      IsSweep(job) ? SweepOpening(job, curves) : "", IsCheck(job) ? "" : RunsTable(job));
  std::vector<const v1::Run*> candidates;
  for (const v1::Run& run : job.runs()) {
    if (run.verdict()) candidates.push_back(&run);
  }
  std::ranges::stable_sort(candidates, std::greater(), &v1::Run::verdict);
  for (const v1::Run* run : candidates) {
    ASSIGN_OR_RETURN(const std::string section, Candidate(source, job, *run));
    html += section;
  }
  ASSIGN_OR_RETURN(const std::string charts, Charts(source, job, curves));
  return absl::StrCat(html, charts, IsCheck(job) ? "" : Meshes(job), "\n</html>\n");
}

}  // namespace lockstep
