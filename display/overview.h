#pragma once

#include <string>
#include <vector>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

struct Overview {
  // Whose jobs these are; empty for all teams.
  std::string team;
  // The first of the `unfinished` jobs, in the order in which they get slots.
  std::vector<v1::Job> queue;
  int unfinished = 0;
  std::vector<v1::Worker> workers;
  std::vector<v1::Job> finished;
  // Where the next of those are, if there are more.
  std::string older;
};

// The coordinator's front page. It has no script, and links each job to jobs/ID.
std::string OverviewPage(const Overview& overview);

}  // namespace lockstep
