// SHA-256, which identifies inputs, models and outputs by their content.
#pragma once

#include <memory>

#include "platform/files.h"

struct evp_md_ctx_st;

namespace nnunet {

class Sha256 {
 public:
  Sha256();

  void update(std::string_view bytes);
  std::string finish();  // 64 lower-case hexadecimal digits

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

std::string compute_sha256(std::string_view bytes);

// Reads the file in chunks, so memory does not depend on its size.
std::string compute_file_sha256(const fs::path& file);

}  // namespace nnunet
