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

// A server's TLS certificate chain and key, which can be reloaded from their files. Thread-safe. It
// must outlive the servers that use it.
class Certificate {
 public:
  // Returns InvalidArgument unless both files are in PEM form and the key belongs to the
  // certificate.
  static absl::StatusOr<std::unique_ptr<Certificate>> Load(const Path& chain, const Path& key);

  // Reads the files again, and uses their content for new connections. While key and certificate do
  // not match, as when only one has been renewed yet, the earlier pair stays in use.
  void Reload();

  absl::Time expiry() const;

  // Returns credentials that follow Reload. Use them for only one port of one server.
  std::shared_ptr<grpc::ServerCredentials> GrpcCredentials();
  // Makes an OpenSSL server use the certificate, and follow Reload.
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
