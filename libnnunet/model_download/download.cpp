#include "model_download/download.h"

#include "base/text.h"
#include "formats/hash.h"
#include "model_download/http.h"

namespace nnunet {

std::vector<fs::path> download_models(const Context& context, const std::string& url,
                                      const fs::path& results_directory, bool overwrite,
                                      const std::string& sha256) {
  const std::string expected_hash = to_lower_case(sha256);
  require(sha256.empty() || (sha256.size() == 64 &&
                             expected_hash.find_first_not_of("0123456789abcdef") == std::string::npos),
          "`sha256` is {:?}; expected 64 hexadecimal digits", sha256);
  validate_redirect_chain({&url, 1}, !sha256.empty());
  const ScratchDirectory scratch_directory(results_directory);
  const fs::path archive = scratch_directory.get_path() / "download.zip";
  download_file(context, url, archive, {.has_checksum = !sha256.empty()});
  const std::string actual_hash = sha256.empty() ? "" : compute_file_sha256(archive);
  require(actual_hash == expected_hash, "the download has the SHA-256 {}; expected {}", actual_hash,
          expected_hash);
  return install_models(archive, results_directory, overwrite);
}

}  // namespace nnunet
