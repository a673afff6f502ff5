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

  // Listens at the HOST:PORT of --http, with TLS unless `certificate` is null, and says where on
  // standard output.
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
