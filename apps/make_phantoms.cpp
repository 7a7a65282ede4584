#include <fmt/ranges.h>

#include "cli/command.h"
#include "dataset/phantom.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path dataset_directory;
  PhantomOptions options;
  std::vector<int> shape;
  return Command("Generates a small labelled dataset to try the other commands on.")
      .add_required_option("DIR", dataset_directory,
                           "a new directory, such as nnUNet_raw/Dataset999_Phantoms")
      .add_option("--cases", options.case_count, "training cases")
      .add_option("--test_cases", options.test_case_count, "cases in imagesTs and labelsTs")
      .add_option("--shape", shape, "typical size in voxels, as z y x (default: 24 32 32)")
      .add_option("--channels", options.channel_count, "channels")
      .add_option("--file_ending", options.file_extension, "image format")
      .add_option("--regions", options.use_regions, "declare overlapping regions")
      .add_option("--ignore_label", options.use_ignore_label, "leave every fourth slice unlabelled")
      .run(argc, argv, [&](const Context&) {
        require(!fs::exists(dataset_directory) || fs::is_empty(dataset_directory), "{} is not empty",
                dataset_directory.string());
        require(options.case_count > 0 && options.test_case_count >= 0 && options.channel_count > 0,
                "--cases is {}, --channels is {} and --test_cases is {}; expected at least 1, 1 and 0",
                options.case_count, options.channel_count, options.test_case_count);
        require(shape.empty() || (shape.size() == 3 && std::ranges::min(shape) > 0),
                "--shape is {}; expected three positive integers", fmt::join(shape, " "));
        std::ranges::copy(shape, options.shape.begin());
        write_phantom_dataset(dataset_directory, options);
      });
}
