// Downloads one file over HTTP with libcurl.
#pragma once

#include <map>

#include "platform/files.h"
#include "runtime/context.h"

namespace nnunet {

struct HttpOptions {
  bool has_checksum = false;  // the caller verifies the file, so plain HTTP is allowed
  // The URL's contents never change, so a partial file is continued instead of replaced.
  bool is_immutable = false;
  int max_attempt_count = 5;  // the delay between attempts starts at 0.5 s and doubles
};

// The server answered 404.
class RemoteFileMissing : public Error {
 public:
  explicit RemoteFileMissing(const std::string& message) : Error(message, ErrorCode::system) {}
};

// Headers by lower-case name, from the first response in the chain of redirects that has each.
using HttpHeaders = std::map<std::string, std::string>;

// Retries after a network error or the status 408, 429 or 5xx. If it throws, `file` may hold a prefix of the
// contents.
HttpHeaders download_file(const Context& context, const std::string& url, const fs::path& file,
                          const HttpOptions& options);

// `urls` are a download's URL and its redirects. Without a checksum, each must be HTTPS, or else it and all
// before it must be loopback.
void validate_redirect_chain(std::span<const std::string> urls, bool has_checksum);

}  // namespace nnunet
