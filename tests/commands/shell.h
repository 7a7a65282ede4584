// A fixture that runs shell commands in a temporary directory, with the built executables on PATH, the
// nnUNet_* path and worker variables unset, and no visible GPU.
#pragma once

#include <sys/wait.h>

#include "helpers/helpers.h"

namespace nnunet {

class Shell : public testing::Test {
 protected:
  // Returns the exit status of `command`, and stores its stdout and stderr in `output`.
  int run_command(const std::string& command) {
    const fs::path bin_directory = fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "bin";
    const std::string shell_command = fmt::format(
        "cd '{}' && unset nnUNet_raw nnUNet_preprocessed nnUNet_results nnUNet_n_proc_DA && "
        "export CUDA_VISIBLE_DEVICES= PATH='{}':\"$PATH\" && {{ {}; }} >.output 2>&1",
        directory.get_path().string(), bin_directory.string(), command);
    // NOLINTNEXTLINE(bugprone-command-processor): the tests supply the commands
    const int status = std::system(shell_command.c_str());
    output = as_string_view(read_file(directory / ".output"));
    return WEXITSTATUS(status);
  }

  TemporaryDirectory directory;
  std::string output;
};

#define ASSERT_COMMAND_SUCCEEDS(command) ASSERT_EQ(run_command(command), 0) << output

#define EXPECT_COMMAND_FAILS(command, text) \
  EXPECT_NE(run_command(command), 0);       \
  EXPECT_THAT(output, testing::HasSubstr(text))

}  // namespace nnunet
