#pragma once

#include "client/arguments.h"

namespace lockstep {

// Checks this installation and the cluster, and prints a line for each finding. The command fails
// if any check does.
Command DoctorCommand;

}  // namespace lockstep
