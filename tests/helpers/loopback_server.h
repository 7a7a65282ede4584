// An HTTP server on a loopback port, which answers one request at a time.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <thread>

#include "helpers/helpers.h"

namespace nnunet {

// Each of `headers` ends in "\r\n".
inline std::string make_http_response(int status, std::string_view body, std::string_view headers = "") {
  return fmt::format("HTTP/1.1 {} Status\r\nContent-Length: {}\r\n{}\r\n{}", status, body.size(), headers,
                     body);
}

class LoopbackServer {
 public:
  // `handle_request` returns the bytes of the whole response. The connection is closed after them.
  explicit LoopbackServer(const std::function<std::string(const std::string& request)>& handle_request)
      : listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic_address = reinterpret_cast<sockaddr*>(&address);
    require(bind(listener_, generic_address, size) == 0 && listen(listener_, 1) == 0 &&
                getsockname(listener_, generic_address, &size) == 0,
            "cannot listen on a loopback port");
    port_ = ntohs(address.sin_port);
    thread_ = std::jthread([this, handle_request] {
      for (int client = 0; (client = accept(listener_, nullptr, nullptr)) >= 0; close(client)) {
        std::string request(4096, '\0');
        request.resize(std::max<ssize_t>(recv(client, request.data(), request.size(), 0), 0));
        const std::string response = handle_request(request);
        send(client, response.data(), response.size(), MSG_NOSIGNAL);
      }
    });
  }
  LoopbackServer(const LoopbackServer&) = delete;
  LoopbackServer& operator=(const LoopbackServer&) = delete;
  ~LoopbackServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  std::string get_url(const std::string& path) const {
    return fmt::format("http://127.0.0.1:{}/{}", port_, path);
  }

 private:
  int listener_, port_ = 0;
  std::jthread thread_;
};

}  // namespace nnunet
