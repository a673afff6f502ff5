#include "common/proto_time.h"
#include "common/status.h"
#include "common/version.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/maintenance.h"
#include "coordinator/api/services.h"
#include "lockstep/v1/admin_service.grpc.pb.h"

namespace lockstep {
namespace {

using Context = grpc::ServerContext;

class AdminService final : public v1::AdminService::Service {
 public:
  explicit AdminService(Components& components) : components_(components) {}

  grpc::Status GetCluster(Context* context, const v1::GetClusterRequest*,
                          v1::ClusterFacts* facts) override {
    return Serve(components_.access, context, Permission::kRead, facts, [&](const Caller& caller) {
      facts->set_version(kVersion);
      facts->set_storage(components_.storage);
      facts->set_free_disk_bytes(components_.files.FreeBytes());
      if (components_.certificate != nullptr)
        facts->mutable_certificate_expire_time()->set_seconds(
            absl::ToUnixSeconds(components_.certificate->expiry()));
      if (components_.access.asks_for_tokens()) *facts->mutable_caller() = caller.token;
      return absl::OkStatus();
    });
  }

  grpc::Status ListTeams(Context* context, const v1::ListTeamsRequest*,
                         v1::ListTeamsResponse* response) override {
    return Serve(
        components_.access, context, Permission::kRead, response, [&](const Caller& caller) {
          const std::vector<v1::Team> teams = components_.cluster->admin_requests().ListTeams();
          for (const v1::Team& team : teams) {
            if (caller.MaySee(team.name())) *response->add_teams() = team;
          }
          return absl::OkStatus();
        });
  }

  grpc::Status SetTeam(Context* context, const v1::SetTeamRequest* request,
                       v1::Team* team) override {
    return Administer(context, team, [&](const Caller& caller) {
      RETURN_IF_ERROR(components_.cluster->admin_requests().SetTeam(request->team()));
      caller.Log("team_set", "team", request->team().name());
      const std::vector<v1::Team> teams = components_.cluster->admin_requests().ListTeams();
      *team = *std::ranges::find(teams, request->team().name(), &v1::Team::name);
      return absl::OkStatus();
    });
  }

  grpc::Status CreateToken(Context* context, const v1::CreateTokenRequest* request,
                           v1::Token* token) override {
    return Administer(context, token, [&](const Caller& caller) {
      absl::StatusOr<v1::Token> made = components_.access.Create(*request);
      if (made.ok()) caller.Log("token_created", "token", made->name());
      return made;
    });
  }

  grpc::Status ListTokens(Context* context, const v1::ListTokensRequest*,
                          v1::ListTokensResponse* response) override {
    return Administer(context, response, [&](const Caller&) {
      for (const v1::Token& token : components_.access.List()) *response->add_tokens() = token;
      return absl::OkStatus();
    });
  }

  grpc::Status RevokeToken(Context* context, const v1::RevokeTokenRequest* request,
                           google::protobuf::Empty* none) override {
    return Administer(context, none, [&](const Caller& caller) {
      RETURN_IF_ERROR(components_.access.Revoke(request->name()));
      caller.Log("token_revoked", "token", request->name());
      components_.streams.NotifyAll();
      return absl::OkStatus();
    });
  }

  grpc::Status CollectGarbage(Context* context, const v1::CollectGarbageRequest* request,
                              v1::CollectGarbageResponse* response) override {
    return Administer(context, response, [&](const Caller& caller) {
      if (!request->dry_run()) caller.Log("gc_started", "", "");
      return lockstep::CollectGarbage(*request, components_);
    });
  }

  grpc::Status Backup(Context* context, const v1::BackupRequest* request,
                      grpc::ServerWriter<v1::BackupResponse>* writer) override {
    return Administer(context, writer, [&](const Caller& caller) {
      caller.Log("backup_started", "", "");
      return lockstep::Backup(*request, components_, [&](const v1::BackupResponse& message) {
        RETURN_IF_ERROR(components_.access.Recheck(caller));
        return writer->Write(message) ? absl::OkStatus() : absl::CancelledError();
      });
    });
  }

 private:
  template <typename Response, typename Handler>
  grpc::Status Administer(const Context* context, Response* response, Handler handle) {
    return Serve(components_.access, context, Permission::kAdminister, response, handle);
  }

  Components& components_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(Components& components) {
  return std::make_unique<AdminService>(components);
}

}  // namespace lockstep
