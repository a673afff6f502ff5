#pragma once

#include <openssl/crypto.h>

namespace lockstep {

// Call before any digest or connection. By default OpenSSL frees its state as the program exits,
// while gRPC's threads may still be closing a connection.
inline void StartOpenSsl() { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr); }

}  // namespace lockstep
