#include "worker/command_line.h"

int main(int argc, char** argv) { return lockstep::RunWorker(argc, argv); }
