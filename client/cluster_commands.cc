#include "client/cluster_commands.h"

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/service.h"
#include "common/proto_time.h"
#include "common/status.h"
#include "display/cluster_text.h"
#include "display/units.h"

namespace lockstep {
namespace {

absl::StatusOr<v1::Worker> Drain(Connection& connection, const std::string& name) {
  ASSIGN_OR_RETURN(v1::Worker worker, connection.Drain(name));
  if (worker.busy_slots() > 0) std::cerr << "waiting for its runs to save and move\n";
  for (absl::Time seen = absl::Now(); worker.busy_slots() > 0 && worker.draining();) {
    absl::SleepFor(absl::Milliseconds(100));
    ASSIGN_OR_RETURN(const v1::ListWorkersResponse list, connection.Workers());
    const auto found = std::ranges::find(list.workers(), name, &v1::Worker::name);
    if (found != list.workers().end()) std::tie(worker, seen) = std::pair(*found, absl::Now());
    // A coordinator that has restarted lists a worker only once it is back.
    if (absl::Now() - seen > absl::Seconds(75))
      return absl::UnavailableError(name + " left before its runs had moved");
  }
  return worker;
}

// Prints what `ask(connection)` returns.
template <typename Resource, typename Ask>
absl::StatusOr<ExitCode> Show(const Arguments& arguments, std::string (*as_text)(const Resource&),
                              Ask ask) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const Resource resource, std::invoke(ask, *service.connection));
  return Print(arguments, resource, as_text);
}

}  // namespace

absl::StatusOr<ExitCode> WorkersCommand(const Arguments& arguments) {
  return Show(arguments, WorkersText, &Connection::Workers);
}

absl::StatusOr<ExitCode> DrainCommand(const Arguments& arguments) {
  return Show(arguments, WorkerText, [&](Connection& to) { return Drain(to, arguments.name); });
}

absl::StatusOr<ExitCode> CordonCommand(const Arguments& arguments) {
  return Show(arguments, WorkerText, [&](Connection& to) { return to.Cordon(arguments.name); });
}

absl::StatusOr<ExitCode> UncordonCommand(const Arguments& arguments) {
  return Show(arguments, WorkerText, [&](Connection& to) { return to.Uncordon(arguments.name); });
}

absl::StatusOr<ExitCode> RemoveWorkerCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  const absl::Status drained = Drain(*service.connection, arguments.name).status();
  // The coordinator may still remember a worker that is not connected, so go on to remove it.
  if (!absl::IsNotFound(drained)) RETURN_IF_ERROR(drained);
  RETURN_IF_ERROR(service->RemoveWorker(arguments.name));
  return PrintNothing(arguments);
}

absl::StatusOr<ExitCode> TeamsCommand(const Arguments& arguments) {
  return Show(arguments, TeamsText, &Connection::Teams);
}

absl::StatusOr<ExitCode> SetTeamCommand(const Arguments& arguments) {
  return Show(arguments, TeamText, [&](Connection& connection) -> absl::StatusOr<v1::Team> {
    ASSIGN_OR_RETURN(const v1::ListTeamsResponse list, connection.Teams());
    const auto known = std::ranges::find(list.teams(), arguments.name, &v1::Team::name);
    v1::Team team = known == list.teams().end() || arguments.reset ? v1::Team() : *known;
    team.set_name(arguments.name);
    if (arguments.quota) team.set_quota(*arguments.quota);
    if (arguments.max_priority) team.set_max_priority(*arguments.max_priority);
    if (!arguments.data_roots.empty())
      team.mutable_data_roots()->Assign(arguments.data_roots.begin(), arguments.data_roots.end());
    return connection.SetTeam(team);
  });
}

absl::StatusOr<ExitCode> TokensCommand(const Arguments& arguments) {
  return Show(arguments, TokensText, &Connection::Tokens);
}

absl::StatusOr<ExitCode> CreateTokenCommand(const Arguments& arguments) {
  v1::CreateTokenRequest request;
  v1::Token::Role role = v1::Token::ROLE_UNSPECIFIED;
  if (v1::Token::Role_Parse(absl::AsciiStrToUpper(arguments.role), &role))
    request.mutable_token()->set_role(role);
  request.mutable_token()->set_name(arguments.name);
  request.mutable_token()->set_team(arguments.team);
  if (arguments.duration) *request.mutable_lifetime() = ToProto(*arguments.duration);
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::Token token, service->CreateToken(request));
  std::cerr << "made the token " << token.name() << "; its secret is shown only this once\n";
  return Print<v1::Token>(arguments, token,
                          [](const v1::Token& made) { return made.secret() + "\n"; });
}

absl::StatusOr<ExitCode> RevokeTokenCommand(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  RETURN_IF_ERROR(service->RevokeToken(arguments.name));
  return PrintNothing(arguments);
}

absl::StatusOr<ExitCode> GcCommand(const Arguments& arguments) {
  v1::CollectGarbageRequest request;
  request.set_dry_run(arguments.dry_run);
  if (arguments.duration) *request.mutable_older_than() = ToProto(*arguments.duration);
  ASSIGN_OR_RETURN(const Service service, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::CollectGarbageResponse gone, service->CollectGarbage(request));
  if (arguments.json) {
    std::cout << JsonText(gone);
    return ExitCode::kDone;
  }
  for (const std::string& job : gone.jobs()) std::cout << job << '\n';
  std::cout << (arguments.dry_run ? "would remove " : "removed ") << gone.jobs_size()
            << " jobs and " << gone.files() << " input files, " << BytesText(gone.size_bytes())
            << '\n';
  return ExitCode::kDone;
}

}  // namespace lockstep
