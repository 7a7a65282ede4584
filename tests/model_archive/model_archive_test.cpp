// Tests of exporting and installing model archives.
#include "model_archive/model_archive.h"

#include "helpers/legacy_pth.h"
#include "helpers/untrained_model.h"
#include "platform/directory_lock.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class ModelArchive : public testing::Test {
 protected:
  fs::path export_folds(const std::string& name, const std::vector<std::string>& folds,
                        ExportOptions options = {}) {
    options.output_file = directory / name;
    options.folds = folds;
    export_models({}, workspace, kPhantomDatasetName, options);
    return options.output_file;
  }

  // Puts the case name patient_17 and the directory /clinic wherever training or nnU-Net leaves them.
  void add_private_data() {
    Json dataset = read_json(source_directory / "dataset.json");
    dataset["dataset"] = {{"patient_17", {{"label", "/clinic/patient_17.nii"}}}};
    write_json(source_directory / "dataset.json", dataset);
    const Json recipe{{"epochs", 3}, {"data", {{"weights", {{"patient_17", 2}}}}}};
    weights = model.write_fold(0, 1,
                               {.trainer_name = "nnUNetTrainer",
                                .init_args = {{"dataset_json", dataset}, {"log_file", "/clinic/log"}},
                                .logging = {{"lrs", {0.5}}, {"worst_case", {"patient_17"}}},
                                .extras = {{"recipe", recipe}}});
    write_json(source_directory / "fold_0/recipe.json", recipe);
    write_json(source_directory / "fold_0/debug.json",
               {{"dataset_json", dataset.dump()}, {"batch_size", "2"}});
    const Json case_metrics{{"prediction_file", "/clinic/a/patient_17.nii"},
                            {"reference_file", "/clinic/b/patient_17.nii"}};
    write_json(source_directory / "fold_0/validation/summary.json",
               {{"foreground_mean", {{"Dice", 0.5}}}, {"metric_per_case", Json::array({case_metrics})}});
    write_file(source_directory / "fold_0/validation/patient_17.nii", "mask");
    write_json(source_directory / "fold_0/validation/other_evaluation.json", case_metrics);
    const std::string crossval_directory = "/clinic/my results/Dataset001_Phantoms/model/crossval/";
    write_json(
        source_directory.parent_path() / "inference_information.json",
        {{"best_model_or_ensemble", {{"postprocessing_file", crossval_directory + "postprocessing.pkl"}}}});
    write_file(source_directory.parent_path() / "inference_instructions.txt",
               fmt::format("theirs -pp_pkl_file {0}postprocessing.pkl -np 8 -plans_json {0}plans.json\n"
                           "ours -pp_pkl_file '{0}postprocessing.pkl'\n",
                           crossval_directory));
  }

  // Zips the model's files under `prefix`.
  fs::path zip_model(const std::string& prefix) const {
    ZipWriter archive(directory / "plain.zip", true);
    for (const std::string name : {"plans.json", "dataset.json", "fold_0/checkpoint_final.pth"})
      archive.add_file(prefix + name, source_directory / name);
    archive.add_buffers("README.md", {"text"});
    archive.add_buffers("__MACOSX/._plans.json", {"metadata"});
    archive.commit();
    return directory / "plain.zip";
  }

  TemporaryDirectory directory;
  Workspace workspace = directory.get_workspace();
  UntrainedModel model{workspace};
  Buffer<float> weights = model.write_fold(0, 1);
  fs::path source_directory = model.get_directory(), results_directory = directory / "installed";
  fs::path installed_directory =
      results_directory / source_directory.lexically_relative(workspace.results_directory);
};

TEST_F(ModelArchive, ExportContainsNoCaseNameOrPath) {
  add_private_data();
  for (const bool is_legacy : {false, true}) {
    if (is_legacy) write_file(model.get_checkpoint(0), convert_to_legacy_pth(model.get_checkpoint(0)));
    const fs::path archive = export_folds("model.zip", {"0"});
    // The zip is uncompressed, so it can be searched as text.
    const std::string bytes(as_string_view(read_file(archive)));
    EXPECT_FALSE(bytes.contains("patient_17"));
    EXPECT_FALSE(bytes.contains("clinic"));
    install_models(archive, results_directory, true);
    EXPECT_EQ(TrainedModel::open({installed_directory}).load_weights(0), weights);
    const CheckpointFile checkpoint(installed_directory / "fold_0/checkpoint_final.pth");
    EXPECT_EQ(checkpoint.get_metadata().logging, Json({{"lrs", {0.5}}}));
    EXPECT_EQ(checkpoint.get_metadata().extras["recipe"]["epochs"], 3);
    EXPECT_EQ(checkpoint.read_optimizer_state(model.read_description().make_network(false), {}).slots.at(0),
              weights);
    // Installing over the original changes nothing.
    install_models(archive, workspace.results_directory, false);
    EXPECT_TRUE(read_json(source_directory / "dataset.json").contains("dataset"));
  }
  EXPECT_EQ(read_json(installed_directory / "fold_0/validation/summary.json")["foreground_mean"]["Dice"],
            0.5);
  EXPECT_EQ(as_string_view(read_file(results_directory / kPhantomDatasetName / "inference_instructions.txt")),
            fmt::format("theirs -pp_pkl_file {0}postprocessing.pkl\" -np 8 -plans_json {0}plans.json\"\n"
                        "ours -pp_pkl_file {0}postprocessing.pkl\"\n",
                        "\"${nnUNet_results:-nnUNet_results}/Dataset001_Phantoms/model/crossval/"));
}

TEST_F(ModelArchive, ExportWithPredictionsKeepsCaseNamesButRedactsPaths) {
  add_private_data();
  const fs::path archive = export_folds("model.zip", {"0"}, {.should_include_predictions = true});
  EXPECT_FALSE(as_string_view(read_file(archive)).contains("clinic"));
  install_models(archive, results_directory, false);
  EXPECT_THAT(list_directory(installed_directory / "fold_0/validation"),
              ElementsAre("patient_17.nii", "summary.json"));
  EXPECT_EQ(read_json(installed_directory /
                      "fold_0/validation/summary.json")["metric_per_case"][0]["reference_file"],
            "patient_17.nii");
}

TEST_F(ModelArchive, ExportReplacesOnlyRecordedOutput) {
  write_file(directory / "valuable.zip", "valuable");
  EXPECT_ERROR(export_folds("valuable.zip", {"0"}), "`overwrite`");
  EXPECT_EQ(as_string_view(read_file(directory / "valuable.zip")), "valuable");
  export_folds("valuable.zip", {"0"}, {.overwrite = true});
  model.write_fold(1, 2);
  EXPECT_THAT(ZipReader(export_folds("valuable.zip", {"1"})).list_entry_names(),
              testing::Contains(HasSubstr("fold_1")));
  EXPECT_ERROR(export_folds("model.tar", {"0"}), "expected .zip");
  fs::create_hard_link(source_directory / "plans.json", directory / "input.zip");
  EXPECT_ERROR(export_folds("input.zip", {"0"}, {.overwrite = true}), "is an input");
}

TEST_F(ModelArchive, OverwriteRemovesAllFoldsOfExistingModel) {
  model.write_fold(1, 2);
  install_models(export_folds("old.zip", {"0", "1"}), results_directory, false);
  write_file(installed_directory / "notes.txt", "notes");
  write_file(installed_directory / "default_postprocessing.pkl", "old steps");
  const Buffer<float> new_weights = model.write_fold(0, 3);
  const fs::path archive = export_folds("new.zip", {"0"});
  EXPECT_ERROR(install_models(archive, results_directory, false), "`overwrite`");
  {
    const DirectoryLock training_lock(installed_directory / "fold_1", "locked");
    EXPECT_ERROR(install_models(archive, results_directory, true), "is training");
  }
  fs::copy(archive, installed_directory / "fold_1/new.zip");
  EXPECT_ERROR(install_models(installed_directory / "fold_1/new.zip", results_directory, true),
               "the zip itself");
  EXPECT_EQ(TrainedModel::open({installed_directory}).load_weights(0), weights);
  install_models(archive, results_directory, true);
  EXPECT_THAT(list_directory(installed_directory),
              ElementsAre("dataset.json", "fold_0", "notes.txt", "plans.json"));
  EXPECT_EQ(TrainedModel::open({installed_directory}).load_weights(0), new_weights);
  EXPECT_EQ(std::distance(fs::directory_iterator(results_directory / kPhantomDatasetName), {}), 1);
}

TEST_F(ModelArchive, AddsFoldsOnlyToTheSameModel) {
  model.write_fold(1, 2);
  model.write_fold(2, 3);
  install_models(export_folds("first.zip", {"0"}), results_directory, false);
  install_models(export_folds("second.zip", {"1"}), results_directory, false);
  EXPECT_EQ(TrainedModel::open({installed_directory}).checkpoints.size(), 2);
  Json dataset = read_json(source_directory / "dataset.json");
  dataset["labels"] = {{"background", 0}, {"liver", 1}, {"spleen", 2}};
  write_json(source_directory / "dataset.json", dataset);
  const fs::path other_model = export_folds("third.zip", {"2"});
  EXPECT_ERROR(install_models(other_model, results_directory, false), "dataset.json");
  fs::remove(installed_directory / "dataset.json");
  EXPECT_ERROR(install_models(other_model, results_directory, false), "holds other checkpoints");
  EXPECT_THAT(list_directory(installed_directory), Not(testing::Contains("fold_2")));
}

TEST_F(ModelArchive, InstallsAndOpensAnyTopLevelLayout) {
  const std::string name = source_directory.filename();
  for (const std::string& prefix : {std::string(), std::string("./"), name + "/", std::string("my model/"),
                                    fmt::format("nnUNet_results/{}/{}/", kPhantomDatasetName, name)}) {
    SCOPED_TRACE(prefix);
    fs::remove_all(results_directory);
    EXPECT_THAT(install_models(zip_model(prefix), results_directory, false),
                ElementsAre(installed_directory));
    EXPECT_EQ(TrainedModel::open({installed_directory}).load_weights(0), weights);
    EXPECT_EQ(TrainedModel::open({directory / "plain.zip"}).load_weights(0), weights);
  }
  for (const char* prefix : {"../", "/", ".hidden/../../"})
    EXPECT_ERROR(install_models(zip_model(prefix), results_directory, false), "cannot be used");
  Json plans = read_json(source_directory / "plans.json");
  plans["dataset_name"] = "../escaped";
  write_json(source_directory / "plans.json", plans);
  EXPECT_ERROR(install_models(zip_model(""), results_directory, false), "cannot be used");
}

}  // namespace
}  // namespace nnunet
