#include "common/daemon/http_server.h"

#include <iostream>
#include <thread>

#include "common/daemon/certificate.h"
#include "common/net/address.h"
#include "common/status.h"

#define CPPHTTPLIB_OPENSSL_SUPPORT
#define CPPHTTPLIB_LISTEN_BACKLOG 128
#include "httplib.h"

namespace lockstep {
namespace {

void Answer(const HttpServer::Handler& handler, const httplib::Request& in,
            httplib::Response& out) {
  HttpServer::Response response = {405, "only GET and HEAD are served\n"};
  if (in.method == "GET" || in.method == "HEAD") {
    response = handler({in.path,
                        {in.params.begin(), in.params.end()},
                        in.get_header_value("Host"),
                        in.get_header_value("Authorization")});
  } else {
    response.headers["Allow"] = "GET, HEAD";
  }
  out.status = response.status;
  out.set_content(std::move(response.body), response.type);
  for (const auto& [name, value] : response.headers) out.set_header(name, value);
  out.set_header("Cache-Control", "no-store");
  out.set_header("X-Content-Type-Options", "nosniff");
  out.set_header("X-Frame-Options", "DENY");
}

}  // namespace

struct HttpServer::Parts {
  std::unique_ptr<httplib::Server> server;
  std::jthread thread;
};

HttpServer::HttpServer() : parts_(std::make_unique<Parts>()) {}

HttpServer::~HttpServer() {
  if (parts_->thread.joinable()) parts_->server->stop();
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& address,
                                                              Certificate* certificate,
                                                              Handler handler) {
  ASSIGN_OR_RETURN(HostPort place, ParseHostPort("--http", address));
  std::unique_ptr<HttpServer> result(new HttpServer);
  std::unique_ptr<httplib::Server>& server = result->parts_->server;
  if (certificate == nullptr) {
    server = std::make_unique<httplib::Server>();
  } else {
    server = std::make_unique<httplib::SSLServer>([certificate](void* context) {
      certificate->ServeWith(*static_cast<SSL_CTX*>(context));
      return true;
    });
  }
  // The library's default options would let another process listen on the same port.
  server->set_socket_options(
      [](int socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
  // Each connection occupies a thread, so none may stay open while idle.
  server->set_keep_alive_max_count(1).set_keep_alive_timeout(2).set_payload_max_length(0);
  server->set_pre_routing_handler([handler = std::move(handler)](const auto& in, auto& out) {
    Answer(handler, in, out);
    return httplib::Server::HandlerResponse::Handled;
  });
  if (place.port == 0) {
    place.port = server->bind_to_any_port(place.host);
  } else if (!server->bind_to_port(place.host, place.port)) {
    place.port = -1;
  }
  if (place.port < 0) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", address, "; the port may be taken, or the address not this host's"));
  }
  result->parts_->thread = std::jthread([&listening = *server] { listening.listen_after_bind(); });
  server->wait_until_ready();
  std::cout << absl::StrCat("serving pages on ", certificate == nullptr ? "http://" : "https://",
                            address.substr(0, address.rfind(':') + 1), place.port, "\n")
            << std::flush;
  return result;
}

}  // namespace lockstep
