#include "display/format.h"

#include <algorithm>
#include <format>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "display/sources_text.h"
#include "display/table.h"
#include "display/units.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/util/json_util.h"
#include "google/protobuf/util/type_resolver_util.h"

namespace lockstep {
namespace {

std::string VerdictText(v1::Verdict verdict) { return verdict ? v1::Verdict_Name(verdict) : ""; }

std::string ShardingText(const v1::JobSpec& spec) {
  if (spec.mesh().shard() == 1 && ExpertRanks(spec.mesh()) == 1) return "";
  return absl::AsciiStrToLower(v1::JobSpec::Sharding_Name(spec.sharding()));
}

Row RunRow(const v1::Run& run) {
  const v1::JobSpec& spec = run.spec();
  const bool succeeded = run.state() == v1::SUCCEEDED;
  if (spec.has_recorded()) {
    return {run.name(),
            "recorded",
            "",
            "",
            succeeded ? "" : v1::State_Name(run.state()),
            absl::StrCat(run.step(), "/", spec.steps()),
            run.latest().has_loss() ? absl::StrFormat("%.6f", run.latest().loss()) : "",
            "",
            "",
            "",
            "",
            "",
            VerdictText(run.verdict())};
  }
  return {
      run.name(),
      MeshText(MeshOf(run)),
      ShardingText(spec),
      absl::StrCat(spec.cut().data() * spec.cut().tensor() * spec.cut().spatial() *
                   ContextSlices(spec.cut())),
      succeeded ? "" : v1::State_Name(run.state()),
      spec.has_steps() ? absl::StrCat(run.step(), "/", spec.steps()) : "0",
      run.has_latest() ? absl::StrFormat("%.6f", run.latest().loss()) : "",
      run.latest().has_val_loss() ? absl::StrFormat("%.6f", run.latest().val_loss()) : "",
      run.latest().has_val_accuracy() ? absl::StrFormat("%.4f", run.latest().val_accuracy()) : "",
      succeeded ? MillisecondsText(run.median_step_seconds()) : "",
      succeeded ? BytesText(run.peak_memory_bytes()) : "",
      run.fingerprint(),
      VerdictText(run.verdict())};
}

std::string SplitNote(const v1::Run& run) {
  if (!run.has_step_split()) return "";
  const v1::StepSplit& split = run.step_split();
  return absl::StrCat("a step of ", run.name(), ": compute ", MillisecondsText(split.compute()),
                      ", communication ", MillisecondsText(split.communication()), ", data ",
                      MillisecondsText(split.data()), ", waiting ",
                      MillisecondsText(split.waiting()), "\n");
}

std::string ArithmeticText(const v1::JobSpec& run) {
  return absl::AsciiStrToLower(v1::JobSpec::Arithmetic_Name(run.arithmetic())) + " arithmetic";
}

// Has one line for the job if its runs agree, and else one for each run that has started.
std::string ArithmeticNotes(const v1::Job& job) {
  std::set<std::string> kinds;
  std::string notes;
  for (const v1::Run& run : job.runs()) {
    if (!run.spec().arithmetic() || run.has_recording()) continue;
    kinds.insert(ArithmeticText(run.spec()));
    absl::StrAppend(&notes, run.name(), " has ", ArithmeticText(run.spec()), "\n");
  }
  return kinds.size() == 1 ? absl::StrCat("the job has ", *kinds.begin(), "\n") : notes;
}

std::string ArithmeticNote(const v1::RunPlan& run) {
  if (run.spec().arithmetic() == v1::JobSpec::PORTABLE && !run.spec().device())
    return "  portable arithmetic, unless it gets a GPU\n";
  const std::string& why = run.why_not_portable();
  return absl::StrCat("  ", ArithmeticText(run.spec()), why.empty() ? "" : ", as ", why, "\n");
}

std::string CutNotes(const v1::RunPlan& run) {
  std::string notes;
  if (run.stages_size() > 1) {
    const auto name = [&](std::string* out, int unit) { *out += run.units(unit); };
    absl::StrAppendFormat(&notes, "  stages begin at %s; the pipeline idles %.0f%% of a step\n",
                          absl::StrJoin(run.stages(), ", ", name), 100 * run.idle_share());
  }
  if (run.couples_tiles())
    notes += "  operators couple the micro-batches, so all forwards run before the backwards\n";
  if (run.expert_layers() > 0) {
    absl::StrAppend(&notes, "  routing is assumed to be even in all ", run.expert_layers(),
                    " layers of experts; a rank whose experts get more tokens needs more memory ",
                    "and time\n");
  }
  if (run.counts_loads_first())
    notes +=
        "  each forward runs twice, as the balancing loss needs the loads of the whole batch\n";
  int64_t pool = 0;
  for (const v1::RankPlan& rank : run.ranks()) pool = std::max(pool, rank.graph_pool_bytes());
  if (pool > 0)
    absl::StrAppend(&notes, "  the CUDA graph's pool keeps ", BytesText(pool),
                    " of the peak between steps\n");
  for (const std::string& node : run.fallbacks())
    absl::StrAppend(&notes, "  inputs all-gathered first: ", node, "\n");
  return notes;
}

// A plan's small parts must not look like none, so those below 1 MiB get a smaller unit.
std::string PartText(int64_t bytes) {
  if (bytes >= 1 << 20) return BytesText(bytes);
  return bytes < 1 << 10 ? absl::StrCat(bytes, " B")
                         : absl::StrFormat("%.1f KiB", static_cast<double>(bytes) / 1024);
}

std::string GradientsNote(const v1::RunPlan& run) {
  if (std::ranges::count(run.ranks(), 0, &v1::RankPlan::gradient_bytes) == 0) return "";
  const int64_t element_bytes = run.spec().precision() == v1::JobSpec::FP64 ? 8 : 4;
  return absl::StrCat("  none yet: memory peaks before the rank keeps its first gradient; all ",
                      "gradients of the model take ",
                      PartText(run.trainable_parameters() * element_bytes), "\n");
}

std::string TwinNote(const v1::RunPlan& run) {
  if (run.twin_ranks().empty()) return "";
  const v1::RankPlan& rank =
      *std::ranges::max_element(run.twin_ranks(), {}, &v1::RankPlan::peak_tensor_bytes);
  return absl::StrCat("  its twin in fp64, if a verdict needs one, peaks at ",
                      PartText(rank.peak_tensor_bytes()), " on a rank, of which ",
                      PartText(rank.activation_bytes()), " are activations\n");
}

// Ranks whose rows would be equal share one row, which names the first of them.
std::string RanksTable(const v1::RunPlan& run) {
  const auto axes = AxesOf(run.spec().mesh());
  std::vector<Row> rows = {{"  RANKS", "MICRO-BATCHES", "PEAK MEMORY", "= PARAMETERS",
                            "+ GRADIENTS SO FAR", "+ OPTIMIZER STATE", "+ ACTIVATIONS"}};
  for (const auto& [axis, size] : axes) rows[0].push_back("SENT ON " + absl::AsciiStrToUpper(axis));
  std::map<Row, std::vector<int>> ranks;
  for (int index = 0; index < run.ranks_size(); ++index) {
    const v1::RankPlan& rank = run.ranks(index);
    Row row = {"",
               absl::StrCat(rank.tiles()),
               PartText(rank.peak_tensor_bytes()),
               PartText(rank.parameter_bytes()),
               rank.gradient_bytes() > 0 ? PartText(rank.gradient_bytes()) : "none yet",
               rank.optimizer_bytes() > 0 ? PartText(rank.optimizer_bytes()) : "none",
               PartText(rank.activation_bytes())};
    for (const auto& [axis, size] : axes) {
      const auto sent = rank.sent_bytes_by_axis().find(axis);
      row.push_back(sent == rank.sent_bytes_by_axis().end() ? "" : PartText(sent->second));
    }
    if (!ranks.contains(row)) rows.push_back(row);
    ranks[row].push_back(index);
  }
  for (Row& row : std::span(rows).subspan(1)) {
    const std::vector<int>& alike = ranks[row];
    row[0] = absl::StrCat("  ", alike[0],
                          alike.size() > 1 ? absl::StrCat(" and ", alike.size() - 1, " more") : "");
  }
  return Table(rows);
}

// Serialises a message with the entries of each map in the order of their keys. The JSON printer
// keeps that order, whereas a message in memory has another one in each process.
std::string WithSortedMaps(const google::protobuf::Message& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream stream(&sink);
    stream.SetSerializationDeterministic(true);
    std::ignore = message.SerializeToCodedStream(&stream);
  }
  return bytes;
}

std::string Exact(bool present, double value) { return present ? std::format("{}", value) : ""; }

}  // namespace

std::string JsonText(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  const std::unique_ptr<google::protobuf::util::TypeResolver> types(
      google::protobuf::util::NewTypeResolverForDescriptorPool(
          "", google::protobuf::DescriptorPool::generated_pool()));
  std::string text;
  // The conversion fails only for an Any of an unknown type, which our messages cannot hold.
  google::protobuf::util::BinaryToJsonString(types.get(), absl::StrCat("/", message.GetTypeName()),
                                             WithSortedMaps(message), &text, options)
      .IgnoreError();
  return text;
}

std::string DifferenceText(const v1::Difference& difference) {
  std::vector<std::string> sizes;
  if (difference.has_ratio())
    sizes.push_back(absl::StrFormat("norm ratio %.9g", difference.ratio()));
  if (difference.has_distance())
    sizes.push_back(absl::StrFormat("distance %.2g", difference.distance()));
  return absl::StrCat("first differs at step ", difference.step(), ", ",
                      v1::Phase_Name(difference.phase()),
                      difference.tensor().empty() ? "" : ", in ", difference.tensor(),
                      sizes.empty() ? "" : " (" + absl::StrJoin(sizes, ", ") + ")");
}

std::string VerdictNotes(const v1::Run& run) {
  if (run.verdict() <= v1::IDENTICAL) return "";
  std::string text = absl::StrCat(run.name(), " is ", VerdictText(run.verdict()), ". ",
                                  run.verdict_reason(), "\n");
  if (run.has_first_difference())
    absl::StrAppend(&text, "  ", run.name(), " ", DifferenceText(run.first_difference()), "\n");
  if (const std::string& advice = run.first_difference().explanation(); !advice.empty())
    absl::StrAppend(&text, "  ", advice, "\n");
  if (run.has_drift() && run.verdict() == v1::EQUIVALENT)
    absl::StrAppendFormat(
        &text, "  In the job's own precision they drift up to %.1e apart, which is not judged.\n",
        run.drift());
  return text;
}

std::string WaitingReason(const v1::Job& job) {
  std::string reason;
  for (const auto* runs : {&job.runs(), &job.probes()}) {
    for (const v1::Run& run : *runs) {
      if (run.state() == v1::RUNNING) return "";
      if (reason.empty()) reason = run.waiting_reason();
    }
  }
  return reason;
}

std::string JobText(const v1::Job& job) {
  std::vector<Row> rows = {{"RUN", "MESH", "SHARDING", "TILES", "STATE", "STEP", "LOSS", "VAL LOSS",
                            "VAL ACCURACY", "STEP TIME", "MEMORY", "FINGERPRINT", "VERDICT"}};
  std::string notes = job.has_origin() ? "this job is " + OriginText(job.origin()) + "\n" : "";
  notes += ArithmeticNotes(job);
  for (const v1::Run& run : job.runs()) {
    rows.push_back(RunRow(run));
    notes += SplitNote(run) + VerdictNotes(run);
    if (run.has_best_step()) {
      absl::StrAppendFormat(&notes, "%s has its best checkpoint at step %d, with val_loss %.6f\n",
                            run.name(), run.best_step(), run.best_val_loss());
    }
    if (WasStoppedEarly(job, run))
      absl::StrAppend(&notes, run.name(), " was stopped early, by compare.stop_early\n");
    if (HasFailedAlone(job, run)) {
      absl::StrAppend(&notes, run.name(), " failed: ", run.interruption(), "\n");
    } else if (!run.interruption().empty()) {
      absl::StrAppend(&notes, run.name(), " has had ", run.attempts(),
                      run.attempts() == 1 ? " attempt" : " attempts",
                      "; its last interruption: ", run.interruption(), "\n");
    }
    if (run.checkpoint_step() > 0 && IsFinal(job.state()) && run.state() != v1::SUCCEEDED) {
      absl::StrAppend(&notes, run.name(), " has a checkpoint of step ", run.checkpoint_step(),
                      ", from which `lockstep resume` goes on\n");
    }
    if (!run.waiting_reason().empty()) {
      absl::StrAppend(&notes, run.name(), " waits: ", run.waiting_reason(), "\n");
    }
  }
  for (const v1::Run& probe : job.probes()) {
    if (IsFinal(probe.state())) continue;
    absl::StrAppend(&notes, probe.name(),
                    probe.waiting_reason().empty() ? " is under way" : " waits: ",
                    probe.waiting_reason(), "\n");
  }
  const std::string outcome = job.error().empty() ? VerdictText(job.verdict()) : job.error();
  return absl::StrCat(Table(rows), "\n", notes, job.id(), " (",
                      job.name().empty() ? "" : job.name() + ", ", "seed ", job.seed(), ") ",
                      v1::State_Name(job.state()), outcome.empty() ? "" : ": ", outcome, "\n");
}

std::string PlanText(const v1::Plan& plan) {
  std::vector<std::string> runs;
  for (const v1::RunPlan& run : plan.runs()) {
    const v1::JobSpec& spec = run.spec();
    const std::string sharding = ShardingText(spec);
    runs.push_back(absl::StrFormat(
        "%s: %s%s, %s, %s\n"
        "  %d parameters (%d trainable) in %d units\n"
        "  %d steps of %d samples: %.3g epochs of %d samples\n"
        "  a checkpoint has %s\n%s",
        spec.name(), MeshText(spec.mesh()), sharding.empty() ? "" : ", sharding " + sharding,
        CutText(spec.cut()), PrecisionText(spec.precision()), run.parameters(),
        run.trainable_parameters(), run.units_size(), spec.steps(), spec.batch_size(),
        1.0 * spec.steps() * spec.batch_size() / static_cast<double>(run.samples()), run.samples(),
        BytesText(run.checkpoint_bytes()),
        ArithmeticNote(run) + SourcesText(run) + CutNotes(run) + RanksTable(run) +
            GradientsNote(run) + TwinNote(run)));
  }
  return absl::StrJoin(runs, "\n");
}

std::string MemoryText(const v1::MemoryProfile& profile) {
  std::vector<Row> rows = {{"LAYER", "DIRECTION", "PARAMETERS", "ALLOCATED", "RESERVED",
                            "ACTIVATIONS", "CHANGE", "GATHERED", "CUMULATIVE"}};
  for (const v1::MemoryProfile::Record& record : profile.records()) {
    Row& row = rows.emplace_back(
        Row{record.name(),
            absl::AsciiStrToLower(v1::MemoryProfile::Direction_Name(record.direction()))});
    for (const int64_t bytes :
         {record.parameter_bytes(), record.allocated_bytes(), record.reserved_bytes(),
          record.activation_bytes(), record.allocation_change_bytes(), record.gathered_bytes(),
          record.cumulative_bytes()})
      row.push_back(absl::StrCat(bytes));
  }
  const v1::MemoryProfile::Summary& summary = profile.summary();
  std::vector<Row> largest = {{"LARGEST ACTIVATIONS", "BYTES"}};
  for (const auto& record : summary.largest_activations())
    largest.push_back({record.name(), absl::StrCat(record.activation_bytes())});
  return absl::StrCat(Table(rows), "\n", Table(largest), "\npeak allocated ",
                      BytesText(summary.peak_allocated_bytes()), ", peak reserved ",
                      BytesText(summary.peak_reserved_bytes()), "\nactivations ",
                      BytesText(summary.total_activation_bytes()), ", allocated by forward ",
                      BytesText(summary.total_forward_allocation_bytes()), "\n");
}

std::string JobsText(const v1::ListJobsResponse& list) {
  std::vector<Row> rows = {
      {"ID", "NAME", "TEAM", "PRIORITY", "STATE", "VERDICT", "CREATED", "WAITS"}};
  const bool has_teams = std::ranges::any_of(
      list.jobs(), [](const v1::Job& job) { return job.team() != kDefaultTeam; });
  for (const v1::Job& job : list.jobs()) {
    rows.push_back({job.id(), job.name(), has_teams ? job.team() : "",
                    job.spec().has_priority() ? absl::StrCat(job.spec().priority()) : "",
                    v1::State_Name(job.state()), VerdictText(job.verdict()),
                    TimeText(job.create_time()), WaitingReason(job)});
  }
  return Table(rows);
}

std::string EventsText(const v1::ListEventsResponse& list) {
  std::vector<Row> rows = {{"TIME", "RUN", "ATTEMPT", "STEP", "EVENT"}};
  for (const v1::Event& event : list.events()) {
    std::string kind = absl::AsciiStrToLower(v1::Event::Kind_Name(event.kind()));
    std::ranges::replace(kind, '_', ' ');
    rows.push_back({TimeText(event.time()), event.run(),
                    event.attempt() > 0 ? absl::StrCat(event.attempt()) : "",
                    event.has_step() ? absl::StrCat(event.step()) : "",
                    absl::StrCat(kind, ": ", event.text())});
  }
  return Table(rows);
}

std::string CheckpointsText(const v1::ListCheckpointsResponse& list) {
  std::vector<Row> rows = {
      {"STEP", "SIZE", "ATTEMPT", "MESH", "SAVED", "VAL LOSS", "BEST", "DAMAGE"}};
  for (const v1::CheckpointSummary& saved : list.checkpoints()) {
    rows.push_back({absl::StrCat(saved.step()), BytesText(saved.size_bytes()),
                    saved.attempt() > 0 ? absl::StrCat(saved.attempt()) : "parent",
                    MeshText(saved.mesh()), TimeText(saved.create_time()),
                    saved.has_val_loss() ? absl::StrFormat("%.6f", saved.val_loss()) : "",
                    saved.is_best() ? "best" : "", saved.damage()});
  }
  return Table(rows);
}

std::string LogText(const v1::LogLine& line) {
  return absl::StrCat(TimeText(line.time()), " ", line.run(), " rank ", line.rank(), ": ",
                      line.text(), "\n");
}

std::string MetricsCsv(const v1::ListMetricsResponse& list) {
  std::string csv =
      "step,loss,grad_norm,lr,val_loss,step_seconds,tokens,loss_scale,skipped,val_accuracy,"
      "targets";
  const bool has_experts =
      std::ranges::any_of(list.metrics(), &v1::StepMetrics::has_expert_imbalance);
  csv += has_experts ? ",expert_imbalance\n" : "\n";
  for (const v1::StepMetrics& row : list.metrics()) {
    absl::StrAppend(&csv, row.step(), ",", Exact(row.has_loss(), row.loss()), ",",
                    Exact(row.has_grad_norm(), row.grad_norm()), ",", Exact(row.has_lr(), row.lr()),
                    ",", Exact(row.has_val_loss(), row.val_loss()), ",",
                    Exact(true, row.step_seconds()), ",", row.tokens(), ",",
                    Exact(row.has_loss_scale(), row.loss_scale()), ",", row.skipped() ? 1 : 0, ",",
                    Exact(row.has_val_accuracy(), row.val_accuracy()), ",",
                    Exact(row.has_targets(), row.targets()), has_experts ? "," : "",
                    Exact(row.has_expert_imbalance(), row.expert_imbalance()), "\n");
  }
  return csv;
}

std::string StepText(const v1::StepMetrics& metrics) {
  // Only a step of a script's trace has no gradient norm.
  if (!metrics.has_grad_norm())
    return metrics.has_loss() ? absl::StrFormat("loss %.4f  read", metrics.loss()) : "read";
  const double seconds = metrics.step_seconds();
  return absl::StrCat(
      absl::StrFormat("loss %.4f  ", metrics.loss()), metrics.skipped() ? "skipped  " : "",
      metrics.has_val_loss() ? absl::StrFormat("val_loss %.4f  ", metrics.val_loss()) : "",
      metrics.has_val_accuracy() ? absl::StrFormat("val_accuracy %.4f  ", metrics.val_accuracy())
                                 : "",
      metrics.tokens() > 0
          ? absl::StrFormat("%.0f tokens/s", static_cast<double>(metrics.tokens()) / seconds)
          : absl::StrFormat("%.1f samples/s", metrics.samples() / seconds));
}

}  // namespace lockstep
