#pragma once

// Names differences in the routing of a mixture of experts. A token's choice of experts is
// discrete, so the smallest difference in two nearly equal scores can change it.

#include <string>

#include "absl/status/statusor.h"
#include "coordinator/verdict/observation_reader.h"

namespace lockstep {

// Adds to the explanation of a fault, if the runs route differently in its step.
absl::Status ExplainByRouting(ObservationReader reference, ObservationReader candidate,
                              v1::Difference& difference);

// For runs that differ by rounding. Returns sentences, with a space before each, that name the
// first kept step in which they route differently, or "" if there is none.
absl::StatusOr<std::string> RoutingNote(ObservationReader reference, ObservationReader candidate,
                                        int steps);

}  // namespace lockstep
