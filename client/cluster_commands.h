// The commands about workers, teams, tokens and garbage.
#pragma once

#include "client/arguments.h"

namespace lockstep {

Command WorkersCommand, DrainCommand, CordonCommand, UncordonCommand, RemoveWorkerCommand,
    TeamsCommand, SetTeamCommand, TokensCommand, CreateTokenCommand, RevokeTokenCommand, GcCommand;

}  // namespace lockstep
