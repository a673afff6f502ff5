#pragma once

#include "client/arguments.h"

namespace lockstep {

// `lockstep prepare`: writes a job's tokenised data and its model's graph to a folder, and prints
// the fields that name them.
Command PrepareCommand;

}  // namespace lockstep
