#include "cli/evaluation_options.h"
#include "dataset/cases.h"

using namespace nnunet;

int main(int argc, char** argv) {
  Command command("Scores masks against the truth, for a list of labels.");
  EvaluationArguments arguments(command);
  std::vector<int> labels;
  std::optional<int> ignore_label;
  command.add_required_option("-l", labels, "the labels to score")
      .add_option("-il", ignore_label, "a label of the truth that does not count");
  return command.run(argc, argv, [&](const Context& context) {
    const auto masks = find_masks(arguments.ground_truth_directory);
    require(!masks.empty(), "GT_DIR {} holds no masks", arguments.ground_truth_directory.string());
    Evaluation evaluation{arguments.ground_truth_directory,
                          arguments.prediction_directory,
                          ImageReader::from_extension(masks.begin()->second.string()),
                          {},
                          ignore_label};
    for (const int label : labels) evaluation.targets.push_back({fmt::format("label {}", label), {label}});
    arguments.run(context, evaluation);
  });
}
