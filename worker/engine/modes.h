// What the rank program can be asked to do; see rank.proto.
#pragma once

#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// Checks a job's runs against their files and, if asked, estimates their memory and traffic.
// The error lists what is wrong with each run.
v1::CheckResult CheckRuns(const v1::CheckTask& request);

// Writes the tokens of a run's text to a file.
v1::TokeniseResult Tokenise(const v1::TokeniseTask& request);

// Writes the answer to standard output. It skips LibTorch's static destructors, which take a tenth
// of a second while the caller waits.
[[noreturn]] void AnswerAndExit(const google::protobuf::Message& answer);

// Trains one rank of an attempt, reports any failure to the worker, and ends the process.
[[noreturn]] void TrainAndExit(const v1::RankTask& request);

}  // namespace lockstep
