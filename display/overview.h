#pragma once

#include <string>
#include <vector>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// What the coordinator's front page shows.
struct Overview {
  // The team whose jobs are shown, or empty for all teams.
  std::string team;
  // The first unfinished jobs, in the order in which they get slots.
  std::vector<v1::Job> queue;
  // The number of all unfinished jobs, which may exceed the length of `queue`.
  int unfinished = 0;
  std::vector<v1::Worker> workers;
  std::vector<v1::Job> finished;
  // The link to the next page of finished jobs, or empty if there are no more.
  std::string older;
};

// The coordinator's front page. It has no script, and links each job to jobs/ID.
std::string OverviewPage(const Overview& overview);

}  // namespace lockstep
