#pragma once

#include <openssl/crypto.h>

namespace lockstep {

// Initialises OpenSSL; call it before any digest or connection. By default OpenSSL would free its
// state at exit, while gRPC's threads may still be closing a connection.
inline void StartOpenSsl() { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr); }

}  // namespace lockstep
