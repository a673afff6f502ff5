#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

class Certificate;

// Answers GET and HEAD on threads of its own, and refuses all other methods.
class HttpServer {
 public:
  struct Request {
    std::string path;
    std::map<std::string, std::string> query;
    std::string host;
    std::string authorization;
  };

  struct Response {
    int status = 200;
    std::string body;
    std::string type = "text/plain; charset=utf-8";
    std::map<std::string, std::string> headers = {};
  };

  using Handler = std::function<Response(const Request&)>;

  // Listens at `address`, the HOST:PORT of --http, and prints the server's URL on standard output.
  // It uses TLS unless `certificate` is null.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& address,
                                                           Certificate* certificate,
                                                           Handler handler);
  // Waits for the requests that are under way.
  ~HttpServer();

 private:
  struct Parts;

  HttpServer();
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
