#include "common/spec/rank_program.h"

#include "common/io/subprocess.h"
#include "common/status.h"

namespace lockstep {
namespace {

template <typename Answer>
absl::StatusOr<Answer> Ask(const char* mode, std::string_view question,
                           absl::FunctionRef<bool()> is_wanted) {
  ASSIGN_OR_RETURN(const std::string program, RankProgram());
  ASSIGN_OR_RETURN(const std::string bytes, RunProgram({program, mode}, question, is_wanted));
  Answer answer;
  if (!answer.ParseFromString(bytes)) return absl::InternalError(program + " gave no answer");
  return answer;
}

}  // namespace

absl::StatusOr<std::string> RankProgram() { return SiblingProgram("lockstep-rank"); }

absl::StatusOr<v1::HostDevices> AskForDevices() {
  return Ask<v1::HostDevices>("devices", "", [] { return true; });
}

absl::StatusOr<v1::CheckResult> CheckWithEngine(const v1::CheckTask& task,
                                                absl::FunctionRef<bool()> is_wanted) {
  return Ask<v1::CheckResult>("check", task.SerializeAsString(), is_wanted);
}

absl::StatusOr<v1::Plan> PlanOf(const v1::CheckResult& result) {
  if (result.has_damage()) return absl::DataLossError(result.damage().text());
  if (!result.error().empty()) return BadInput(result.error());
  return result.plan();
}

absl::StatusOr<v1::TokeniseResult> TokeniseWithEngine(const v1::TokeniseTask& task,
                                                      absl::FunctionRef<bool()> is_wanted) {
  return Ask<v1::TokeniseResult>("tokenise", task.SerializeAsString(), is_wanted);
}

}  // namespace lockstep
