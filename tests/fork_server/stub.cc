// Stands in for lockstep-rank, and has the fork server run it. See protocol.h.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <vector>

#include "tests/fork_server/protocol.h"

namespace lockstep::fork_server {
namespace {

// Returns the status of the server's child.
int RunInServer(const char* argument) {
  std::vector<int> descriptors;
  for (int next = 0; next < kMostDescriptors && fcntl(next, F_GETFD) >= 0; ++next)
    descriptors.push_back(next);
  descriptors.insert(descriptors.begin(), Must(open(".", O_PATH), "open"));

  Request request;
  request.text.assign(argument).push_back('\0');
  for (char** variable = environ; *variable != nullptr; ++variable)
    request.text.append(*variable).push_back('\0');
  request.buffer = {request.text.data(), request.text.size()};
  const size_t bytes = sizeof(int) * descriptors.size();
  request.header.msg_controllen = CMSG_SPACE(bytes);
  cmsghdr* rights = CMSG_FIRSTHDR(&request.header);
  rights->cmsg_len = CMSG_LEN(bytes);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), descriptors.data(), bytes);

  // The whole path of the socket may be longer than an address can be.
  std::filesystem::current_path(std::filesystem::read_symlink("/proc/self/exe").parent_path());
  const int server = Must(socket(AF_UNIX, SOCK_SEQPACKET, 0), "socket");
  Must(connect(server, reinterpret_cast<const sockaddr*>(&kAddress), sizeof kAddress), "connect");
  Must(sendmsg(server, &request.header, 0), "sendmsg");
  // The other end of a pipe must see it close when the child closes it.
  for (const int descriptor : descriptors) close(descriptor);
  int status = 0;
  return recv(server, &status, sizeof status, 0) == sizeof status ? status : W_EXITCODE(127, 0);
}

}  // namespace
}  // namespace lockstep::fork_server

int main(int argc, char** argv) {
  const int status = lockstep::fork_server::RunInServer(argc == 2 ? argv[1] : "");
  if (WIFSIGNALED(status)) raise(WTERMSIG(status));
  return WIFEXITED(status) ? WEXITSTATUS(status) : 127;
}
