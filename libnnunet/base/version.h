// The version and configuration of this build.
#pragma once

#include <string_view>

namespace nnunet {

std::string_view get_version();
std::string_view get_backend_names();     // the back ends that can run networks
std::string_view get_library_versions();  // the dependencies, with the versions that were compiled against

}  // namespace nnunet
