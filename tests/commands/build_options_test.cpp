// Tests that the build configures without its optional dependencies.
#include "commands/shell.h"

namespace nnunet {
namespace {

using testing::HasSubstr;
using testing::Not;

class BuildOptions : public Shell {
 protected:
  // Searching for any of `hidden_packages` is an error.
  static std::string make_configure_command(std::string options,
                                            std::initializer_list<const char*> hidden_packages) {
    for (const char* package : hidden_packages)
      options += fmt::format(" -DCMAKE_DISABLE_FIND_PACKAGE_{}=1", package);
    return "cmake -S \"$NNUNET_SOURCE\" -B configured --preset default " + options;
  }
};

TEST_F(BuildOptions, EngineNeedsNoItkYamlOrJson) {
  ASSERT_COMMAND_SUCCEEDS(
      make_configure_command("-DNNUNET_ENGINE_ONLY=1", {"ITK", "yaml-cpp", "nlohmann_json"}));
  ASSERT_COMMAND_SUCCEEDS(
      "ninja -C configured -t targets all | sed -n 's|^libnnunet/libnnunet_\\(.*\\)\\.a:.*|\\1|p'");
  EXPECT_THAT(output, testing::AllOf(HasSubstr("backends"), Not(HasSubstr("formats"))));
  // All packages share one include directory, so an undeclared include would still compile.
  std::ranges::replace(output, '\n', ' ');
  EXPECT_EQ(run_command("cd \"$NNUNET_SOURCE/libnnunet\" && grep -rE '#include <(itk|yaml-cpp|nlohmann)' " +
                        output),
            1)
      << output;
}

TEST_F(BuildOptions, OptionalDependenciesCanBeSwitchedOff) {
  ASSERT_COMMAND_SUCCEEDS(make_configure_command(
      "-DNNUNET_LIBTORCH=0 -DNNUNET_MPI=0 -DNNUNET_ONEDNN=0 -DNNUNET_ONNX=0", {"dnnl", "OpenMP", "ONNX"}));
  EXPECT_EQ(run_command("grep -oE 'lib(torch_cpu|mpi|dnnl|onnx|cudnn)\\.so' configured/build.ninja"), 1)
      << output;
}

}  // namespace
}  // namespace nnunet
