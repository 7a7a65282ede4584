#include "cli/command.h"
#include "training/reports.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path model_directory, output_path;
  std::string dataset;
  ModelName model_name;
  bool overwrite = false;
  return Command(
             "Writes one HTML page about a dataset (-d) or a model (-m, or -d and -c). A model's page shows "
             "slices of its worst cases.")
      .add_option("-d", dataset, "dataset, as 4, Dataset004_Name or Task004_Name")
      .add_option("-c", model_name.configuration, "a model's configuration, such as 3d_fullres")
      .add_option("-tr", model_name.trainer, "trainer")
      .add_option("-p", model_name.plans, "plans")
      .add_option("-m", model_directory, "a model's directory")
      .add_option("-o", output_path,
                  "the page (default: report.html in the dataset's or the model's directory)")
      .add_overwrite_option(overwrite)
      .run(argc, argv, [&](const Context& context) {
        require(model_directory.empty() != dataset.empty(), "give either -m or -d");
        require(output_path.empty() || output_path.extension() == ".html", "-o must end in .html, but is {}",
                output_path.string());
        const Workspace workspace = Workspace::from_environment(context);
        if (!dataset.empty()) dataset = workspace.resolve_dataset_name(dataset);
        if (model_directory.empty() && !model_name.configuration.empty())
          model_directory = workspace.find_model_directory(dataset, model_name);
        if (output_path.empty())
          output_path =
              (model_directory.empty() ? workspace.preprocessed_directory / dataset : model_directory) /
              "report.html";
        ReportFile report(output_path, overwrite);
        if (model_directory.empty())
          return report.write_dataset_report(context, workspace, dataset, model_name.plans);
        report.write_model_report(context, workspace, model_directory);
      });
}
