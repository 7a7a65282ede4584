#include "cli/evaluation_options.h"
#include "evaluate/postprocess.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path prediction_directory, ground_truth_directory;
  bool should_remove_masks = false, overwrite = false;
  Command command("Finds out where keeping only the largest component helps, and writes postprocessing.pkl.");
  command.add_required_option("-i", prediction_directory, "the predicted masks")
      .add_required_option("-ref", ground_truth_directory, "the true masks")
      .add_option("--remove_postprocessed", should_remove_masks, "do not keep the postprocessed masks")
      .add_overwrite_option(overwrite)
      .add_worker_option("-np");
  DescriptionFiles description_files(command, "-dataset_json", "-plans_json");
  return command.run(argc, argv, [&](const Context& context) {
    determine_postprocessing(
        context,
        Evaluation::from_label_scheme(ground_truth_directory, prediction_directory,
                                      description_files.load_image_reader(prediction_directory),
                                      description_files.load_label_scheme(prediction_directory)),
        !should_remove_masks, overwrite);
  });
}
