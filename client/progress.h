#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// Shows a job's progress on standard error: a live bar on a terminal, and plain lines elsewhere.
class Progress {
 public:
  // `known` is the state of the job that the user has already seen, or an empty job. Only later
  // changes are shown.
  explicit Progress(const v1::Job& known);
  // Erases the bar.
  ~Progress() { DrawBar(""); }

  void Show(const v1::Job& job);

 private:
  // What has been printed about one run.
  struct Told {
    int step = 0;
    absl::Time time = absl::InfinitePast();
    std::string waiting_reason;
    int attempts = 0;
    int ended_attempts = 0;
    bool has_failed = false;
    bool has_verdict = false;
  };

  void ShowRun(const v1::Job& job, const v1::Run& run, bool job_is_idle, Told& told);
  void PrintLine(const std::string& line) const;
  void DrawBar(const std::string& bar) const;

  bool on_terminal_;
  std::vector<Told> told_;
  std::optional<int> warnings_;
  std::string probe_;  // The last that was announced.
};

}  // namespace lockstep
