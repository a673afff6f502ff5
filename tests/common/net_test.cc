// None of these tests opens a connection: the addresses are numeric, and a channel connects only
// when it is first used.
#include "common/net/access.h"
#include "common/net/address.h"
#include "tests/common/support.h"

namespace lockstep {
namespace {

// An address that RFC 5737 reserves for documentation.
constexpr char kOtherHost[] = "192.0.2.1:7411";

TEST(AddressTest, SplitsHostAndPort) {
  const auto parts = [](const char* address) {
    const HostPort place = ParseHostPort("--listen", address).value();
    return std::pair(place.host, place.port);
  };
  EXPECT_THAT(parts("head.example:7411"), testing::Pair("head.example", 7411));
  EXPECT_THAT(parts("[::1]:0"), testing::Pair("::1", 0));
  EXPECT_THAT(parts("0.0.0.0:65535"), testing::Pair("0.0.0.0", 65535));
  for (const char* address :
       {"", "host", "7411", ":7411", "host:", "host:http", "host:-1", "host:65536", "[::1]"})
    EXPECT_THAT(ParseHostPort("--listen", address).status(), IsRefused("--listen is ")) << address;
}

TEST(AddressTest, OnlyLoopbackAndUnixSocketsAreLocal) {
  for (const char* address :
       {"127.0.0.1:1", "127.8.9.1:1", "[::1]:1", "unix:/run/a", "unix-abstract:a"})
    EXPECT_TRUE(IsLocalAddress(address)) << address;
  for (const char* address : {"0.0.0.0:1", "[::]:1", kOtherHost, "127.0.0.1"})
    EXPECT_FALSE(IsLocalAddress(address)) << address;
}

TEST(AddressTest, AnUnknownInterfaceIsRefusedWithTheKnownOnes) {
  EXPECT_EQ(AddressOfInterface("lo").value(), "127.0.0.1");
  EXPECT_THAT(AddressOfInterface("none0").status(), IsRefused("no interface named none0"));
  EXPECT_THAT(AddressOfInterface("none0").status().message(), testing::ContainsRegex("are .*lo"));
}

class AccessTest : public FolderTest {
 protected:
  static Access To(const char* address) {
    Access access;
    access.coordinator = address;
    return access;
  }

  const std::string secret_ = std::string(32, 's');
};

TEST_F(AccessTest, ATokenFileMayHaveAByteOrderMarkAndLineEnds) {
  EXPECT_EQ(ReadTokenFile(Put("token", "\xEF\xBB\xBF " + secret_ + "\r\n")).value(), secret_);
  for (const std::string& text : {std::string(), secret_.substr(1), "token: " + secret_})
    EXPECT_THAT(ReadTokenFile(Put("token", text)).status(), IsRefused("holds no token")) << text;
  EXPECT_THAT(ReadTokenFile(folder_ / "none").status(), IsRefused("the token file"));
}

TEST_F(AccessTest, ATokenMayNotLeaveTheHostUnencrypted) {
  Access access = To(kOtherHost);
  access.token = secret_;
  EXPECT_THAT(OpenChannel(access).status(), IsRefused("would cross the network unencrypted"));
  access.coordinator = "127.0.0.1:7411";
  EXPECT_EQ(OpenChannel(access).status(), absl::OkStatus());
}

TEST_F(AccessTest, WrongSettingsAreRefused) {
  EXPECT_THAT(OpenChannel(To("127.0.0.1")).status(), IsRefused("give HOST:PORT"));
  Access access = To("127.0.0.1:7411");
  access.tls_server_name = "head";
  EXPECT_THAT(OpenChannel(access).status(), IsRefused("--tls-server-name needs"));
  access.tls_ca = Put("ca.pem", "not a certificate");
  EXPECT_THAT(OpenChannel(access).status(), IsRefused("holds no certificate"));
}

}  // namespace
}  // namespace lockstep
