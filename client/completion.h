#pragma once

#include <string>
#include <string_view>

#include "CLI/CLI.hpp"

namespace lockstep {

// What makes bash, zsh or fish ask `lockstep completion words`.
std::string CompletionScript(std::string_view shell);

// The commands and flags that could end a command line that is being typed, one a line. Where
// there are none, the shell offers files.
std::string Completions(CLI::App& app, std::string_view line);

}  // namespace lockstep
