// Translates the parameter names in the library's messages into command-line flags.
#pragma once

#include <string>
#include <string_view>

namespace nnunet {

// Replaces each known parameter in backticks, such as `overwrite`, with its flag. Other text is unchanged.
std::string substitute_flags(std::string_view message);

}  // namespace nnunet
