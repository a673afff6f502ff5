#include "coordinator/api/admin_service.h"

#include "common/proto_time.h"
#include "common/status.h"
#include "common/version.h"
#include "coordinator/api/authorize.h"
#include "coordinator/api/maintenance.h"
#include "lockstep/v1/admin_service.grpc.pb.h"

namespace lockstep {
namespace {

using Context = grpc::ServerContext;

class AdminService final : public v1::AdminService::Service {
 public:
  explicit AdminService(Parts& parts) : parts_(parts) {}

  grpc::Status GetCluster(Context* context, const v1::GetClusterRequest*,
                          v1::ClusterFacts* facts) override {
    return Serve(parts_.gate, context, Right::kRead, facts, [&](const Caller& caller) {
      facts->set_version(kVersion);
      facts->set_free_disk_bytes(parts_.storage.FreeBytes());
      if (parts_.certificate != nullptr)
        facts->mutable_certificate_expire_time()->set_seconds(
            absl::ToUnixSeconds(parts_.certificate->expiry()));
      if (parts_.gate.asks_for_tokens()) *facts->mutable_caller() = caller.token;
      return absl::OkStatus();
    });
  }

  grpc::Status ListTeams(Context* context, const v1::ListTeamsRequest*,
                         v1::ListTeamsResponse* response) override {
    return Serve(parts_.gate, context, Right::kRead, response, [&](const Caller& caller) {
      const std::vector<v1::Team> teams = parts_.cluster->ListTeams();
      for (const v1::Team& team : teams) {
        if (caller.Sees(team.name())) *response->add_teams() = team;
      }
      return absl::OkStatus();
    });
  }

  grpc::Status SetTeam(Context* context, const v1::SetTeamRequest* request,
                       v1::Team* team) override {
    return Administer(context, team, [&](const Caller& caller) {
      RETURN_IF_ERROR(parts_.cluster->SetTeam(request->team()));
      caller.Log("team_set", "team", request->team().name());
      const std::vector<v1::Team> teams = parts_.cluster->ListTeams();
      *team = *std::ranges::find(teams, request->team().name(), &v1::Team::name);
      return absl::OkStatus();
    });
  }

  grpc::Status CreateToken(Context* context, const v1::CreateTokenRequest* request,
                           v1::Token* token) override {
    return Administer(context, token, [&](const Caller& caller) {
      absl::StatusOr<v1::Token> made = parts_.gate.Create(*request);
      if (made.ok()) caller.Log("token_created", "token", made->name());
      return made;
    });
  }

  grpc::Status ListTokens(Context* context, const v1::ListTokensRequest*,
                          v1::ListTokensResponse* response) override {
    return Administer(context, response, [&](const Caller&) {
      for (const v1::Token& token : parts_.gate.List()) *response->add_tokens() = token;
      return absl::OkStatus();
    });
  }

  grpc::Status RevokeToken(Context* context, const v1::RevokeTokenRequest* request,
                           google::protobuf::Empty* none) override {
    return Administer(context, none, [&](const Caller& caller) {
      RETURN_IF_ERROR(parts_.gate.Revoke(request->name()));
      caller.Log("token_revoked", "token", request->name());
      parts_.feeds.AnnounceAll();
      return absl::OkStatus();
    });
  }

  grpc::Status CollectGarbage(Context* context, const v1::CollectGarbageRequest* request,
                              v1::CollectGarbageResponse* response) override {
    return Administer(context, response, [&](const Caller& caller) {
      if (!request->dry_run()) caller.Log("gc_started", "", "");
      return lockstep::CollectGarbage(*request, parts_);
    });
  }

  grpc::Status Backup(Context* context, const v1::BackupRequest*,
                      grpc::ServerWriter<v1::BackupResponse>* writer) override {
    return Administer(context, writer, [&](const Caller& caller) {
      caller.Log("backup_started", "", "");
      return lockstep::Backup(parts_, [&](const v1::BackupResponse& message) {
        RETURN_IF_ERROR(parts_.gate.Recheck(caller));
        return writer->Write(message) ? absl::OkStatus() : absl::CancelledError();
      });
    });
  }

 private:
  template <typename Response, typename Handler>
  grpc::Status Administer(const Context* context, Response* response, Handler handle) {
    return Serve(parts_.gate, context, Right::kAdminister, response, handle);
  }

  Parts& parts_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(Parts& parts) {
  return std::make_unique<AdminService>(parts);
}

}  // namespace lockstep
