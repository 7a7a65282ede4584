#include "cli/evaluation_options.h"
#include "evaluate/postprocess.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path input_directory, output_directory, postprocessing_path;
  bool overwrite = false;
  Command command("Applies stored postprocessing to a directory of masks.");
  command.add_required_option("-i", input_directory, "the predicted masks")
      .add_required_option("-o", output_directory, "the directory for the results")
      .add_required_option("-pp_file -pp_pkl_file", postprocessing_path,
                           "postprocessing.json or postprocessing.pkl")
      .add_overwrite_option(overwrite)
      .add_worker_option("-np");
  DescriptionFiles description_files(command, "-dataset_json", "-plans_json");
  return command.run(argc, argv, [&](const Context& context) {
    postprocess_directory(
        context, description_files.load_image_reader(input_directory), input_directory, output_directory,
        read_postprocessing(postprocessing_path, description_files.load_label_scheme(input_directory)),
        overwrite);
  });
}
