// Log lines on standard output and progress on standard error.
#pragma once

#include "runtime/context.h"

namespace nnunet {

void attach_console(Context& context, bool should_show_progress);
void print_error(std::string_view message);

}  // namespace nnunet
