#include "common/net/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <memory>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace lockstep {
namespace {

// Returns an IP address as text, or an empty string for any other kind of address.
std::string Numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text = {};
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
    return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

}  // namespace

absl::StatusOr<HostPort> ParseHostPort(std::string_view flag, std::string_view address) {
  const size_t colon = address.rfind(':');
  HostPort parts;
  if (colon == 0 || colon == std::string_view::npos ||
      !absl::SimpleAtoi(address.substr(colon + 1), &parts.port) || parts.port < 0 ||
      parts.port > UINT16_MAX)
    return BadInput(flag, " is ", address, "; give HOST:PORT, such as 127.0.0.1:7411");
  parts.host = absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]");
  return parts;
}

bool IsLocalAddress(std::string_view address) {
  if (address.starts_with("unix:") || address.starts_with("unix-abstract:")) return true;
  const absl::StatusOr<HostPort> parts = ParseHostPort("", address);
  addrinfo* found = nullptr;
  if (!parts.ok() || getaddrinfo(parts->host.c_str(), nullptr, nullptr, &found) != 0) return false;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    const std::string text = Numeric(found->ai_addr);
    if (!text.starts_with("127.") && text != "::1") return false;
  }
  return true;
}

absl::StatusOr<std::string> AddressOfInterface(const std::string& name) {
  ifaddrs* entry = nullptr;
  if (getifaddrs(&entry) != 0) return absl::ErrnoToStatus(errno, "cannot list the interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(entry, freeifaddrs);
  std::set<std::string> names;
  std::string best;
  for (; entry != nullptr; entry = entry->ifa_next) {
    const std::string text = Numeric(entry->ifa_addr);
    // Another host cannot use a link-local address without knowing which of its own interfaces
    // leads to it.
    if (text.empty() || text.starts_with("fe80:")) continue;
    names.insert(entry->ifa_name);
    if (entry->ifa_name != name) continue;
    if (entry->ifa_addr->sa_family == AF_INET) return text;
    if (best.empty()) best = text;
  }
  if (!best.empty()) return best;
  return BadInput("no interface named ", name, " has an address; those that have are ",
                  absl::StrJoin(names, ", "));
}

}  // namespace lockstep
