// A fork server for the rank program, which saves the system tests most of their time: loading
// LibTorch takes a new rank 0.6 s, and a fork takes a few milliseconds.
//
// The server is the rank program that ships, with server.cc preloaded. A stub takes that program's
// place beside the client and the worker. The stub asks the server for a child that has the stub's
// arguments, environment, folder and descriptors. It ends as that child ends, and the child is
// killed when the stub is.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace lockstep::fork_server {

// The socket is in the folder of the stub, which is the working directory of the server.
inline constexpr sockaddr_un kAddress = {.sun_family = AF_UNIX, .sun_path = "socket"};

// A rank has the three standard descriptors, and one socket to its worker.
inline constexpr int kMostDescriptors = 4;

// The stub's one message. Its text is the program's one argument and then the variables, each ended
// by a NUL. Its descriptors are the working directory and then 0, 1 and so on. The reply is an int,
// the child's status from waitpid.
struct Request {
  Request() = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  std::string text = std::string(1 << 17, '\0');
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * (1 + kMostDescriptors))> control = {};
  iovec buffer = {text.data(), text.size()};
  msghdr header = {.msg_name = nullptr,
                   .msg_namelen = 0,
                   .msg_iov = &buffer,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size(),
                   .msg_flags = 0};
};

// Returns the result of a system call, or ends the process if the call failed.
template <typename Result>
Result Must(Result result, const char* what) {
  if (result >= 0) return result;
  std::perror(what);
  std::_Exit(127);
}

}  // namespace lockstep::fork_server
