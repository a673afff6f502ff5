#pragma once

namespace lockstep {

// Parses the arguments of `lockstep`, runs the command that they name, and returns the exit code.
int RunClient(int argc, char** argv);

}  // namespace lockstep
