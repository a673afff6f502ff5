#pragma once

#include "client/arguments.h"

namespace lockstep {

// Checks this installation and the cluster, a line for each finding. It fails if any check does.
Command DoctorCommand;

}  // namespace lockstep
