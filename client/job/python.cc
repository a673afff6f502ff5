#include "client/job/python.h"

#include <unistd.h>

#include <cstdlib>
#include <string>

#include "absl/time/clock.h"
#include "client/signal_catcher.h"
#include "common/io/subprocess.h"
#include "common/status.h"

namespace lockstep {
namespace {

// The version of the request and the answer, which python/lockstep/__main__.py reads and writes.
constexpr int kPythonProtocol = 1;
constexpr int64_t kMaxAnswerBytes = 64 << 20;

}  // namespace

absl::StatusOr<Json> AskPython(Json request, std::string_view who) {
  const char* chosen = std::getenv("LOCKSTEP_PYTHON");
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  request["version"] = kPythonProtocol;
  ASSIGN_OR_RETURN(const File in, File::InMemory(request.dump()));
  ASSIGN_OR_RETURN(const File out, File::InMemory(""));
  const SignalCatcher catcher;
  // With a safe path, Python imports nothing from the current folder, which may be a model's.
  ASSIGN_OR_RETURN(Subprocess child,
                   Subprocess::Start(
                       {.arguments = {"/usr/bin/env", "PYTHONSAFEPATH=1", python, "-m", "lockstep"},
                        .descriptors = {in.descriptor(), out.descriptor(), STDERR_FILENO},
                        .orphan_signal = SIGTERM}));
  while (!child.Poll() && !SignalCatcher::has_caught()) absl::SleepFor(absl::Milliseconds(5));
  child.Signal(SIGTERM);
  const absl::Status end = child.Wait();
  RETURN_IF_ERROR(SignalCatcher::Check());
  ASSIGN_OR_RETURN(const std::string text, out.ReadAll(kMaxAnswerBytes));
  absl::StatusOr<Json> answer = ParseJsonObject(text);
  if (answer.ok() && answer->contains("error"))
    return BadInput(answer->at("error").get<std::string>());
  if (answer.ok()) return answer;
  return BadInput(who, " needs Python on the client, but `", python, " -m lockstep` ",
                  end.ok() ? "gave no answer" : end.message(),
                  "; run `pip install 'lockstep[all]'`, or set LOCKSTEP_PYTHON to a Python that "
                  "has it");
}

}  // namespace lockstep
