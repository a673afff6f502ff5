#include "common/daemon/certificate.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/log.h"
#include "common/status.h"
#include "grpc/credentials.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxPemBytes = 1 << 20;

auto Reader(const std::string& text) {
  return std::unique_ptr<BIO, decltype(&BIO_free)>(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
}

// Without this callback, OpenSSL would ask for an encrypted key's password at the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*is_writing*/, void* /*data*/) { return -1; }

// Credentials that ask a callback for the current pair. gRPC's own file watcher would serve a key
// beside a certificate that does not match it.
class FetchedCredentials final : public grpc::ServerCredentials {
 public:
  FetchedCredentials(grpc_ssl_server_certificate_config_callback fetch, void* data)
      : ServerCredentials(grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE, fetch, data))) {}
};

}  // namespace

struct Certificate::Pair {
  std::string chain_text;
  std::string key_text;
  std::shared_ptr<X509> leaf;
  std::shared_ptr<STACK_OF(X509)> issuers;
  std::shared_ptr<EVP_PKEY> key;
  absl::Time expiry;
};

absl::StatusOr<std::unique_ptr<Certificate>> Certificate::Load(const Path& chain, const Path& key) {
  std::unique_ptr<Certificate> certificate(new Certificate(chain, key));
  const absl::StatusOr<std::shared_ptr<const Pair>> pair = certificate->Read();
  if (!pair.ok()) return BadInput(pair.status().message());
  certificate->pair_ = *pair;
  return certificate;
}

absl::StatusOr<std::shared_ptr<const Certificate::Pair>> Certificate::Read() const {
  const auto pair = std::make_shared<Pair>();
  ASSIGN_OR_RETURN(pair->chain_text, ReadFile(chain_, kMaxPemBytes));
  ASSIGN_OR_RETURN(pair->key_text, ReadFile(key_, kMaxPemBytes));
  const std::shared_ptr<const Pair> known = Current();
  if (known && known->chain_text == pair->chain_text && known->key_text == pair->key_text)
    return known;

  const absl::Cleanup forget_errors = [] { ERR_clear_error(); };
  const auto chain = Reader(pair->chain_text);
  pair->leaf.reset(PEM_read_bio_X509(chain.get(), nullptr, NoPassword, nullptr), X509_free);
  if (!pair->leaf) return BadInput(chain_.string(), " holds no certificate in PEM form");
  pair->issuers.reset(sk_X509_new_null(), OSSL_STACK_OF_X509_free);
  while (X509* issuer = PEM_read_bio_X509(chain.get(), nullptr, NoPassword, nullptr))
    sk_X509_push(pair->issuers.get(), issuer);
  pair->key.reset(
      PEM_read_bio_PrivateKey(Reader(pair->key_text).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  if (!pair->key)
    return BadInput(key_.string(), " holds no private key in PEM form without a password");
  if (X509_check_private_key(pair->leaf.get(), pair->key.get()) != 1) {
    return BadInput(key_.string(), " is not the key of the first certificate in ", chain_.string());
  }
  std::tm end = {};
  ASN1_TIME_to_tm(X509_get0_notAfter(pair->leaf.get()), &end);
  pair->expiry = absl::FromTM(end, absl::UTCTimeZone());
  LOG_IF(WARNING, pair->expiry < absl::Now()) << chain_.string() << " has expired; renew it";
  return pair;
}

void Certificate::Reload() {
  const absl::StatusOr<std::shared_ptr<const Pair>> pair = Read();
  LOG_IF_EVERY_N_SEC(WARNING, !pair.ok(), 60)
      << "the earlier certificate stays: " << pair.status().message();
  const absl::MutexLock lock(mutex_);
  if (!pair.ok() || std::exchange(pair_, *pair) == *pair) return;
  LogEvent("certificate_reloaded", "it lasts until " + absl::FormatTime(pair_->expiry), {});
}

std::shared_ptr<const Certificate::Pair> Certificate::Current() const {
  const absl::MutexLock lock(mutex_);
  return pair_;
}

absl::Time Certificate::expiry() const { return Current()->expiry; }

std::shared_ptr<grpc::ServerCredentials> Certificate::GrpcCredentials() {
  const auto fetch = [](void* data, grpc_ssl_server_certificate_config** config) {
    Certificate& self = *static_cast<Certificate*>(data);
    const absl::MutexLock lock(self.mutex_);
    if (std::exchange(self.given_to_grpc_, self.pair_) == self.pair_)
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair texts = {self.pair_->key_text.c_str(),
                                              self.pair_->chain_text.c_str()};
    *config = grpc_ssl_server_certificate_config_create(nullptr, &texts, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  };
  return std::make_shared<FetchedCredentials>(fetch, this);
}

void Certificate::ServeWith(SSL_CTX& context) {
  const auto choose = [](SSL* connection, void* data) {
    const std::shared_ptr<const Pair> pair = static_cast<Certificate*>(data)->Current();
    return SSL_use_cert_and_key(connection, pair->leaf.get(), pair->key.get(), pair->issuers.get(),
                                /*override=*/1);
  };
  SSL_CTX_set_min_proto_version(&context, TLS1_2_VERSION);
  SSL_CTX_set_cert_cb(&context, choose, this);
}

}  // namespace lockstep
