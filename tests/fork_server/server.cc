// Preloaded into the rank program, this turns it into a fork server. See protocol.h.
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "tests/fork_server/protocol.h"

namespace lockstep::fork_server {
namespace {

using Main = int (*)(int, char**, char**);
Main program_main = nullptr;

// Libraries read these variables as they load, which for a child is too early.
std::set<std::string_view> LoadTimeVariables(char** variables) {
  constexpr std::array kPrefixes = {"ATEN_", "DNNL_",         "GLIBC_",       "KMP_",
                                    "LD_",   "MALLOC_",       "MKL_",         "ONEDNN_",
                                    "OMP_",  "PYTORCH_ALLOC", "PYTORCH_CUDA", "TORCH_"};
  std::set<std::string_view> found;
  for (; *variables != nullptr; ++variables) {
    const std::string_view variable = *variables;
    if (std::ranges::any_of(kPrefixes, [&](const char* one) { return variable.starts_with(one); }))
      found.insert(variable);
  }
  return found;
}

// Runs in a new child: takes on what the stub has sent, and runs the program.
[[noreturn]] void BecomeProgram(char* program, int stub) {
  Request request;
  const ssize_t size = Must(recvmsg(stub, &request.header, 0), "recvmsg");
  const cmsghdr* rights = CMSG_FIRSTHDR(&request.header);
  // The stub was killed before it asked.
  if (rights == nullptr) std::_Exit(127);
  std::vector<int> descriptors((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
  std::memcpy(descriptors.data(), CMSG_DATA(rights), sizeof(int) * descriptors.size());
  Must(fchdir(descriptors[0]), "fchdir");
  // The server has more than kMostDescriptors open, so no target is among those received.
  const int count = static_cast<int>(descriptors.size()) - 1;
  for (int target = 0; target < count; ++target)
    Must(dup2(descriptors[1 + target], target), "dup2");
  for (int other = count; other < 1024; ++other) close(other);

  std::vector<char*> variables;
  char* const argument = request.text.data();
  for (char* next = strchr(argument, 0) + 1; next < argument + size; next = strchr(next, 0) + 1)
    variables.push_back(next);
  variables.push_back(nullptr);
  if ((request.header.msg_flags & MSG_TRUNC) != 0 ||
      LoadTimeVariables(variables.data()) != LoadTimeVariables(environ)) {
    std::fputs("the fork server cannot give a rank this environment; use the usual programs\n",
               stderr);
    std::_Exit(127);
  }
  environ = variables.data();
  std::array<char*, 3> arguments = {program, argument, nullptr};
  std::exit(program_main(2, arguments.data(), environ));
}

int Serve(int /*argc*/, char** argv, char** /*variables*/) {
  // LD_PRELOAD names this library first. A stub's has only those after it.
  const std::string preloaded = std::getenv("LD_PRELOAD");
  unsetenv("LD_PRELOAD");
  if (const size_t colon = preloaded.find(':'); colon != std::string::npos)
    setenv("LD_PRELOAD", &preloaded[colon + 1], /*replace=*/1);
  sigset_t child_signal;
  sigemptyset(&child_signal);
  sigaddset(&child_signal, SIGCHLD);
  sigprocmask(SIG_BLOCK, &child_signal, nullptr);
  const int child_ends = Must(signalfd(-1, &child_signal, SFD_NONBLOCK), "signalfd");
  const int listener = Must(socket(AF_UNIX, SOCK_SEQPACKET, 0), "socket");
  Must(bind(listener, reinterpret_cast<const sockaddr*>(&kAddress), sizeof kAddress), "bind");
  Must(listen(listener, SOMAXCONN), "listen");
  std::puts("ready");
  std::fflush(stdout);

  // The connection to each child's stub.
  std::map<pid_t, int> stubs;
  while (true) {
    std::vector<pollfd> watched = {{listener, POLLIN, 0}, {child_ends, POLLIN, 0}};
    // With no events named, poll reports only that the stub has gone.
    for (const auto& [child, stub] : stubs) watched.push_back({stub, 0, 0});
    Must(poll(watched.data(), watched.size(), -1), "poll");

    auto result = watched.begin() + 2;
    std::erase_if(stubs, [&](const auto& entry) {
      if ((result++)->revents == 0) return false;
      kill(entry.first, SIGKILL);
      close(entry.second);
      return true;
    });
    for (signalfd_siginfo ignored; read(child_ends, &ignored, sizeof ignored) > 0;) {
    }
    int status = 0;
    for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (const auto entry = stubs.extract(child)) {
        send(entry.mapped(), &status, sizeof status, MSG_NOSIGNAL);
        close(entry.mapped());
      }
    }
    if (watched[0].revents == 0) continue;
    const int stub = Must(accept(listener, nullptr, nullptr), "accept");
    const pid_t child = Must(fork(), "fork");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      sigprocmask(SIG_UNBLOCK, &child_signal, nullptr);
      BecomeProgram(argv[0], stub);
    }
    stubs[child] = stub;
  }
}

}  // namespace

// Every program starts through this function of glibc, once all its libraries are initialised.
int StartMain(Main main, int argc, char** argv, Main init, void (*fini)(), void (*rtld_fini)(),
              void* stack_end) asm("__libc_start_main");
int StartMain(Main main, int argc, char** argv, Main init, void (*fini)(), void (*rtld_fini)(),
              void* stack_end) {
  program_main = main;
  const auto usual = reinterpret_cast<decltype(&StartMain)>(dlsym(RTLD_NEXT, "__libc_start_main"));
  return usual(Serve, argc, argv, init, fini, rtld_fini, stack_end);
}

}  // namespace lockstep::fork_server
