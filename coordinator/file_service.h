#pragma once

#include <memory>

#include "common/digest_store.h"
#include "grpcpp/impl/service_type.h"

namespace lockstep {

// lockstep.v1.FileService. `files` must outlive it.
std::unique_ptr<grpc::Service> MakeFileService(const DigestStore& files);

}  // namespace lockstep
