#pragma once

#include <string>
#include <string_view>

#include "CLI/CLI.hpp"

namespace lockstep {

// The script that makes bash, zsh or fish call `lockstep completion words`.
std::string CompletionScript(std::string_view shell);

// The commands and flags that could complete the last word of `line`, one on each line. If there
// are none, the shell offers file names.
std::string Completions(CLI::App& app, std::string_view line);

}  // namespace lockstep
