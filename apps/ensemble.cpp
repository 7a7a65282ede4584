#include "evaluate/ensemble.h"

#include "cli/command.h"

using namespace nnunet;

int main(int argc, char** argv) {
  std::vector<fs::path> input_directories;
  fs::path output_directory;
  bool save_npz = false, overwrite = false;
  return Command("Averages the probabilities that several models saved, and writes the masks.")
      .add_required_option("-i", input_directories, "directories from nnunet_predict --save_probabilities")
      .add_required_option("-o", output_directory, "the directory for the masks")
      .add_option("--save_npz", save_npz, "also write the averaged probabilities")
      .add_overwrite_option(overwrite)
      .add_worker_option("-np")
      .run(argc, argv, [&](const Context& context) {
        std::vector<EnsembleMember> members(input_directories.size());
        std::ranges::transform(input_directories, members.begin(), [](const fs::path& directory) {
          return EnsembleMember{directory, {directory}};
        });
        ensemble_predictions(context, members, output_directory, save_npz, overwrite);
      });
}
