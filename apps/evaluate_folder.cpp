#include "cli/evaluation_options.h"

using namespace nnunet;

int main(int argc, char** argv) {
  Command command("Scores masks against the truth, for the labels or regions of a dataset.");
  EvaluationArguments arguments(command);
  DescriptionFiles description_files(command, "-djfile", "-pfile");
  return command.run(argc, argv, [&](const Context& context) {
    const fs::path& prediction_directory = arguments.prediction_directory;
    arguments.report_options.protected_inputs = {
        description_files.dataset_path.empty() ? prediction_directory / "dataset.json"
                                               : description_files.dataset_path,
        description_files.plans_path.empty() ? prediction_directory / "plans.json"
                                             : description_files.plans_path};
    arguments.run(context,
                  Evaluation::from_label_scheme(arguments.ground_truth_directory, prediction_directory,
                                                description_files.load_image_reader(prediction_directory),
                                                description_files.load_label_scheme(prediction_directory)));
  });
}
