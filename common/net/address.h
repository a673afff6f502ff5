#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

struct HostPort {
  std::string host;  // Without the brackets of an IPv6 address.
  int port = 0;
};

// Parses HOST:PORT. An error starts with `flag`, the name of the flag that gave the address.
absl::StatusOr<HostPort> ParseHostPort(std::string_view flag, std::string_view address);

// Whether only this host can reach HOST:PORT or unix:PATH.
bool IsLocalAddress(std::string_view address);

// The IP address of a network interface, IPv4 if it has one.
absl::StatusOr<std::string> AddressOfInterface(const std::string& name);

}  // namespace lockstep
