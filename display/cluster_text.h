// Workers, teams and tokens as text.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "display/table.h"
#include "lockstep/v1/admin_service.pb.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// A row of headings, and then a row for each worker.
std::vector<Row> WorkerRows(std::span<const v1::Worker> workers);

std::string WorkersText(const v1::ListWorkersResponse& list);
std::string WorkerText(const v1::Worker& worker);
std::string TeamsText(const v1::ListTeamsResponse& list);
std::string TeamText(const v1::Team& team);
std::string TokensText(const v1::ListTokensResponse& list);

}  // namespace lockstep
