#include "base/version.h"

namespace nnunet {

std::string_view get_version() { return NNUNET_VERSION; }
std::string_view get_backend_names() { return NNUNET_BACK_ENDS; }
std::string_view get_library_versions() { return NNUNET_LIBRARIES; }

}  // namespace nnunet
