// The flags that several programs have.
#pragma once

#include <cstdlib>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "common/log.h"
#include "common/net/access.h"

namespace lockstep {

// Adds the flags that fill in `access`, and returns the option --coordinator.
inline CLI::Option* AddAccessFlags(CLI::App& app, Access& access, const char* coordinator_help) {
  CLI::Option* address = app.add_option("--coordinator", access.coordinator, coordinator_help)
                             ->envname("LOCKSTEP_COORDINATOR");
  app.add_option("--tls-ca", access.tls_ca, "Use TLS, and trust the certificates in this PEM file")
      ->envname("LOCKSTEP_TLS_CA");
  app.add_flag("--tls", access.tls, "Use TLS, and trust the system's authorities")
      ->envname("LOCKSTEP_TLS");
  app.add_option("--tls-server-name", access.tls_server_name,
                 "The name in the coordinator's certificate, if that is not its HOST")
      ->envname("LOCKSTEP_TLS_SERVER_NAME");
  app.add_option("--token-file", access.token_file,
                 "The file that holds the token; by default it is read from LOCKSTEP_TOKEN")
      ->envname("LOCKSTEP_TOKEN_FILE");
  app.add_flag("--insecure", access.insecure, "Allow unencrypted traffic with other hosts");
  if (const char* token = std::getenv("LOCKSTEP_TOKEN")) access.token = token;
  // Child processes must not inherit the secret.
  unsetenv("LOCKSTEP_TOKEN");
  return address;
}

inline void AddLogFlag(CLI::App& app, LogFormat& format) {
  app.add_option_function<std::string>(
         "--log-format",
         [&format](const std::string& name) {
           format = name == "json" ? LogFormat::kJson : LogFormat::kText;
         },
         "text by default; json writes one object on each line")
      ->check(CLI::IsMember({"text", "json"}));
}

// Removes the variables for TLS and tokens from the environment. They are meant for a remote
// cluster, and the daemons of a local one must not inherit them.
inline void ForgetAccessVariables() {
  for (const char* name :
       {"LOCKSTEP_TLS", "LOCKSTEP_TLS_CA", "LOCKSTEP_TLS_SERVER_NAME", "LOCKSTEP_TOKEN_FILE"})
    unsetenv(name);
}

// Adds a flag that takes a time such as "90s", "12h" or "30d". `target` is an absl::Duration, or an
// optional one.
template <typename Target>
CLI::Option* AddDurationFlag(CLI::App& app, const char* name, Target& target, const char* help) {
  const auto read = [name, &target](const std::string& given) {
    std::string text = absl::StrReplaceAll(given, {{" ", ""}});
    const bool is_days = text.ends_with('d');
    if (is_days) text.back() = 'h';
    absl::Duration time;
    const bool is_read = absl::ParseDuration(text, &time) &&
                         (!is_days || text.find_first_not_of("0123456789.") == text.size() - 1);
    if (is_days) time *= 24;
    if (!is_read || time < absl::ZeroDuration() || time > absl::Hours(1'000'000))
      throw CLI::ValidationError(name, absl::StrCat(given, " is no time such as 90s, 12h or 30d"));
    target = time;
  };
  return app.add_option_function<std::string>(name, read, help)->type_name("TIME");
}

}  // namespace lockstep
