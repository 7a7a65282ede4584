#include "formats/hash.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <fstream>

#include "base/error.h"

namespace nnunet {

Sha256::Sha256() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  require(state_ && EVP_DigestInit(state_.get(), EVP_sha256()) == 1, "OpenSSL cannot initialise SHA-256");
}

void Sha256::update(std::string_view bytes) { EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()); }

std::string Sha256::finish() {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> hash{};
  EVP_DigestFinal(state_.get(), hash.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(hash, ""));
}

std::string compute_sha256(std::string_view bytes) {
  Sha256 hash;
  hash.update(bytes);
  return hash.finish();
}

std::string compute_file_sha256(const fs::path& file) {
  Sha256 hash;
  Bytes chunk(1 << 18);
  std::ifstream stream(file, std::ios::binary);
  while (stream.read(chunk.data(), std::ssize(chunk)).gcount() > 0)
    hash.update(as_string_view(chunk).substr(0, stream.gcount()));
  if (!stream.eof()) fail("cannot read {}: {}", file.string(), std::generic_category().message(errno));
  return hash.finish();
}

}  // namespace nnunet
