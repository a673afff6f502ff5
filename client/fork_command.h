#pragma once

#include "client/arguments.h"

namespace lockstep {

// `lockstep fork`. The parent's files stay on the coordinator, and only new ones are uploaded.
Command ForkCommand;

}  // namespace lockstep
