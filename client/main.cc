#include "client/command_line.h"

int main(int argc, char** argv) { return lockstep::RunClient(argc, argv); }
