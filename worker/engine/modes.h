// What the rank program can be asked to do; see rank.proto.
#pragma once

#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// Checks a job's runs against their files and, if asked, estimates their memory and traffic.
// The error lists what is wrong with each run.
v1::CheckResult CheckRuns(const v1::CheckTask& request);

// Trains one rank of an attempt, reports any failure to the worker, and ends the process.
[[noreturn]] void TrainAndExit(const v1::RankTask& request);

}  // namespace lockstep
