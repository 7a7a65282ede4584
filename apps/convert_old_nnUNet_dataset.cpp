#include "cli/command.h"
#include "dataset/convert.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path task_directory;
  std::string dataset;
  return Command("Converts a raw task of nnU-Net v1 into a dataset in nnUNet_raw.")
      .add_required_option("DIR", task_directory,
                           "the task's directory, with imagesTr, labelsTr and dataset.json")
      .add_required_option("DATASET", dataset, "the new name, such as Dataset004_Hippocampus")
      .run(argc, argv, [&](const Context& context) {
        convert_v1_task(context, Workspace::from_environment(context), task_directory, dataset);
      });
}
