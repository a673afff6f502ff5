#include "client/completion.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace lockstep {

std::string CompletionScript(std::string_view shell) {
  if (shell == "fish")
    return "complete -c lockstep -a '(env COMP_LINE=(commandline -cp) lockstep completion "
           "words)'\n";
  // Both shells add arguments of their own, which sh swallows.
  return absl::StrCat(shell == "zsh"
                          ? "(( $+functions[compdef] )) || { autoload -U compinit && compinit; }\n"
                            "autoload -U +X bashcompinit && bashcompinit\n"
                          : "",
                      "complete -o default -C \"sh -c 'lockstep completion words'\" lockstep\n");
}

std::string Completions(CLI::App& app, std::string_view line) {
  std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
  if (line.empty() || line.ends_with(' ')) words.emplace_back();
  std::vector<CLI::App*> chain = {&app};
  bool awaits_value = false;
  for (size_t i = 1; i + 1 < words.size(); ++i) {
    if (std::exchange(awaits_value, false)) continue;
    if (CLI::App* command = chain.back()->get_subcommand_no_throw(words[i]))
      chain.push_back(command);
    for (const CLI::App* parser : chain) {
      const CLI::Option* flag =
          words[i].starts_with('-') ? parser->get_option_no_throw(words[i]) : nullptr;
      if (flag != nullptr) awaits_value = flag->get_items_expected_min() > 0;
    }
  }
  if (awaits_value) return "";

  std::set<std::string> known;
  for (const CLI::App* command : chain.back()->get_subcommands({}))
    known.insert(command->get_name());
  for (const CLI::App* parser : chain) {
    if (!words.back().starts_with('-')) break;
    for (const CLI::Option* flag : parser->get_options()) {
      for (const std::string& name : flag->get_lnames()) known.insert("--" + name);
    }
  }
  std::string text;
  for (const std::string& word : known) {
    if (word.starts_with(words.back())) absl::StrAppend(&text, word, "\n");
  }
  return text;
}

}  // namespace lockstep
