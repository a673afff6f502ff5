#pragma once

namespace lockstep {

// Parses the flags of `lockstep-worker`, runs the daemon until it stops, and returns the exit code.
int RunWorker(int argc, char** argv);

}  // namespace lockstep
