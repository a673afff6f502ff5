#include "client/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "display/format.h"

namespace lockstep {
namespace {

constexpr int kBarWidth = 20;
constexpr int kLinesPerRun = 10;
constexpr absl::Duration kLongestSilence = absl::Seconds(30);

std::string Bar(const v1::Run& run) {
  if (!run.spec().has_steps()) return run.name() + " is counting its samples";
  const auto filled = static_cast<size_t>(int64_t{kBarWidth} * run.step() / run.spec().steps());
  return absl::StrFormat("%s [%-*s] %d/%d  %s", run.name(), kBarWidth, std::string(filled, '='),
                         run.step(), run.spec().steps(),
                         run.has_latest() ? StepText(run.latest()) : "starting");
}

}  // namespace

Progress::Progress(const v1::Job& known) {
  if (known.runs_size() > 0) warnings_ = known.warnings_size();
  for (const v1::Run& run : known.runs()) {
    Told& told = told_.emplace_back();
    told.step = run.state() == v1::SUCCEEDED ? run.step() : run.checkpoint_step();
    told.attempts = told.ended_attempts = run.attempts();
  }
  const char* terminal = std::getenv("TERM");
  on_terminal_ =
      isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

void Progress::Show(const v1::Job& job) {
  if (told_.empty() && IsFinal(job.state())) return;
  told_.resize(job.runs_size());
  for (int next = warnings_.value_or(job.warnings_size()); next < job.warnings_size(); ++next)
    PrintLine("warning: " + job.warnings(next));
  warnings_ = job.warnings_size();
  const auto running = std::ranges::find(job.runs(), v1::RUNNING, &v1::Run::state);
  const bool idle = running == job.runs().end();
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    ShowRun(job, run, idle, told_[index]);
    // The verdicts of a job that has ended follow with its table.
    if (run.verdict() > v1::EQUIVALENT && !IsFinal(job.state()) &&
        !std::exchange(told_[index].has_verdict, true))
      PrintLine(std::string(absl::StripSuffix(VerdictNotes(run), "\n")));
  }
  const auto probe =
      std::ranges::find_if(job.probes(), [](const v1::Run& run) { return !IsFinal(run.state()); });
  if (idle && probe != job.probes().end()) {
    const std::string line =
        absl::StrCat(probe->name(),
                     probe->probe().kind() != v1::Probe::REPLAY
                         ? ": again in " + PrecisionText(probe->spec().precision())
                         : ": again, operator by operator",
                     probe->waiting_reason().empty() ? "" : "; waiting: ", probe->waiting_reason());
    if (line != std::exchange(probe_, line)) PrintLine(line);
    return DrawBar(Bar(*probe));
  }
  DrawBar(idle ? "" : Bar(*running));
}

void Progress::ShowRun(const v1::Job& job, const v1::Run& run, bool job_is_idle, Told& told) {
  if (HasFailedAlone(job, run)) {
    if (!std::exchange(told.has_failed, true))
      PrintLine(absl::StrCat(run.name(), ": failed: ", run.interruption()));
    return;
  }
  const int ended = run.attempts() - (run.state() == v1::QUEUED ? 0 : 1);
  if (!run.interruption().empty() && ended > std::exchange(told.ended_attempts, ended))
    PrintLine(absl::StrCat(run.name(), ": attempt ", ended, " ended: ", run.interruption()));
  if (job_is_idle && !run.waiting_reason().empty() && run.waiting_reason() != told.waiting_reason) {
    told.waiting_reason = run.waiting_reason();
    PrintLine(absl::StrCat(run.name(), ": waiting: ", run.waiting_reason()));
  }
  if (run.attempts() > told.attempts && run.state() != v1::QUEUED) {
    told.attempts = run.attempts();
    told.step = std::min(told.step, run.step());
    told.waiting_reason.clear();
    // A run that has only made room for another run of its comparison has no interruption.
    const char* verb = run.attempts() == 1          ? ": started on "
                       : run.interruption().empty() ? ": goes on with "
                                                    : ": restarted on ";
    PrintLine(absl::StrCat(run.name(), verb, v1::Device_Name(run.spec().device()), ", ",
                           MeshText(run.mesh()), ", ", CutText(run.spec().cut())));
  }
  const int steps = run.spec().steps();
  const bool due = run.step() - told.step >= (steps + kLinesPerRun - 1) / kLinesPerRun ||
                   absl::Now() - told.time > kLongestSilence;
  if (run.step() > told.step && (run.step() == steps || (due && !on_terminal_))) {
    told.step = run.step();
    told.time = absl::Now();
    PrintLine(
        absl::StrCat(run.name(), ": step ", run.step(), "/", steps, "  ", StepText(run.latest())));
  }
}

void Progress::PrintLine(const std::string& line) const {
  DrawBar("");
  std::cerr << line + "\n";
}

void Progress::DrawBar(const std::string& bar) const {
  // Clears the line, and writes with wrapping off so that a long bar stays on it.
  if (on_terminal_) std::cerr << absl::StrCat("\r\033[K\033[?7l", bar, "\033[?7h");
}

}  // namespace lockstep
