#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/io/file.h"
#include "grpcpp/security/server_credentials.h"

namespace lockstep {

// A server's certificate chain and key, which follow their files. Thread-safe. It must outlive the
// servers that use it.
class Certificate {
 public:
  // InvalidArgument unless both are in PEM form, and belong together.
  static absl::StatusOr<std::unique_ptr<Certificate>> Load(const Path& chain, const Path& key);

  // Takes up changed files for new connections. While they do not fit, as between the renewal of
  // one and the other, the earlier pair stays.
  void Reload();

  absl::Time expiry() const;

  // For one port of one server.
  std::shared_ptr<grpc::ServerCredentials> GrpcCredentials();
  void ServeWith(SSL_CTX& context);

 private:
  struct Pair;

  Certificate(Path chain, Path key) : chain_(std::move(chain)), key_(std::move(key)) {}
  absl::StatusOr<std::shared_ptr<const Pair>> Read() const;
  std::shared_ptr<const Pair> Current() const;

  const Path chain_;
  const Path key_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Pair> pair_;
  std::shared_ptr<const Pair> given_to_grpc_;
};

}  // namespace lockstep
