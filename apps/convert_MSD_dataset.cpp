#include "cli/command.h"
#include "dataset/convert.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path task_directory;
  std::optional<int> dataset_id;
  return Command("Converts a Medical Segmentation Decathlon task into a dataset in nnUNet_raw.")
      .add_required_option("-i", task_directory, "the task's directory, such as Task04_Hippocampus")
      .add_option("-overwrite_id", dataset_id, "the dataset's number (default: the task's)")
      .add_worker_option("-np")
      .run(argc, argv, [&](const Context& context) {
        convert_decathlon_task(context, Workspace::from_environment(context), task_directory, dataset_id);
      });
}
