// Tests the public library API (nnunet/model.h), the installation and the command reference.
#include <nnunet/model.h>

#include <future>

#include "base/version.h"
#include "commands/trained_model_fixture.h"
#include "helpers/untrained_model.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;

class Library : public TrainedModelFixture {
 protected:
  // Stores `scan` in a different orientation from the training scans. `expected` is nnunet_predict's mask.
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(train_model());
    const AxisOrder order{{2, 0, 1}, {true, false, true}};
    const Scan original_scan = read_scan({}, {}, std::array{scan_file}, 1);
    write_image(directory / "scan.nii", reorder_axes(original_scan.image, order),
                {reorder_axes(original_scan.geometry.stored_grid, order)});
    scan = read_scan({}, {}, std::array{directory / "scan.nii"}, 1);
    ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i scan.nii -o mask.nii");
    expected = read_mask_file(directory / "mask.nii");
    ASSERT_EQ(std::ranges::max(expected.values), 2);
    const Grid& grid = scan.geometry.stored_grid;
    image = {.dimensions = 3, .channels = 1, .values = scan.image.values.data()};
    for (int i = 0; i < 3; ++i) {
      image.size[i] = grid.shape[2 - i];
      image.spacing[i] = grid.spacing[2 - i];
      for (int j = 0; j < 3; ++j) image.direction[3 * j + i] = grid.directions[2 - i][j];
    }
  }

  Scan scan;
  Mask expected;
  ImageView image{};
};

TEST_F(Library, TwoModelsPredictConcurrentlyWithoutConsoleOutput) {
  const TemporaryDirectory other_directory;
  const UntrainedModel other_model(other_directory.get_workspace(), {.case_count = 5});
  other_model.write_fold(0, 1);
  const auto load_and_predict = [&](const fs::path& path) {
    return Model(path, {.device = "cpu"}).predict(image, {.probabilities = true});
  };
  const Segmentation first_expected = load_and_predict(model_directory),
                     second_expected = load_and_predict(other_model.get_directory());
  ASSERT_NE(first_expected.labels, second_expected.labels);
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  auto second_future = std::async(std::launch::async, load_and_predict, other_model.get_directory());
  const Segmentation first_result = load_and_predict(model_directory), second_result = second_future.get();
  EXPECT_EQ(testing::internal::GetCapturedStdout() + testing::internal::GetCapturedStderr(), "");
  EXPECT_THAT(first_result.labels, ElementsAreArray(expected.values));
  EXPECT_EQ(first_result.probabilities, first_expected.probabilities);
  EXPECT_EQ(second_result.probabilities, second_expected.probabilities);
  Mask argmax_mask(1, expected.shape);
  for (Index i = 0; i < expected.get_voxel_count(); ++i)
    argmax_mask.values[i] = LabelScheme{.label_count = 3}.logits_to_label(&first_result.probabilities[i],
                                                                          expected.get_voxel_count());
  EXPECT_EQ(argmax_mask, expected);
}

TEST_F(Library, ClonesPredictConcurrentlyAfterOriginalIsFreed) {
  auto original_model = std::make_unique<Model>(model_directory, ModelOptions{.device = "cpu"});
  Model first_clone = original_model->clone(), second_clone = original_model->clone();
  original_model.reset();
  // The second prediction runs to its end while the first is blocked in its callback.
  std::vector<std::uint16_t> second_labels;
  const auto predict_with_second_clone = [&](double) {
    if (second_labels.empty())
      second_labels =
          std::async(std::launch::async, [&] { return second_clone.predict(image).labels; }).get();
    return true;
  };
  EXPECT_THAT(first_clone.predict(image, {.progress = predict_with_second_clone}).labels,
              ElementsAreArray(expected.values));
  EXPECT_THAT(second_labels, ElementsAreArray(expected.values));
}

TEST_F(Library, ReportsProgressCancelsAndRejectsInvalidInput) {
  Model loaded_model(model_directory, {.device = "cpu"});
  EXPECT_THAT(loaded_model.channels(), ElementsAre("MRI"));
  EXPECT_EQ(loaded_model.outputs().at(2).label, 2);
  EXPECT_THROW(loaded_model.predict(image, {.progress = [](double) { return false; }}), Stopped);
  EXPECT_THROW(
      loaded_model.predict(image, {.progress = [](double) -> bool { throw std::logic_error("mine"); }}),
      std::logic_error);
  std::vector<double> progress_values;
  const auto record_progress = [&](double fraction) {
    progress_values.push_back(fraction);
    return true;
  };
  EXPECT_THAT(loaded_model.predict(image, {.progress = record_progress}).labels,
              ElementsAreArray(expected.values));
  EXPECT_TRUE(std::ranges::is_sorted(progress_values));
  EXPECT_EQ(progress_values.back(), 1);

  const auto expect_image_rejected = [&](const std::function<void(ImageView&)>& modify_image,
                                         const char* expected_message) {
    ImageView modified_image = image;
    modify_image(modified_image);
    EXPECT_THAT([&] { loaded_model.predict(modified_image); },
                testing::ThrowsMessage<Failure>(HasSubstr(expected_message)));
  };
  expect_image_rejected([](ImageView& input) { input.channels = 2; }, "has 2 channels");
  expect_image_rejected([](ImageView& input) { input.size[1] = -4; }, "is invalid");
  expect_image_rejected([](ImageView& input) { input.spacing[0] = 0; }, "spacing is [");
  expect_image_rejected([](ImageView& input) { input.direction[0] = NAN; }, "direction");
  expect_image_rejected([](ImageView& input) { input.values = nullptr; }, "NULL");
  EXPECT_THAT([&] { Model(directory / "none").channels(); },
              testing::ThrowsMessage<Failure>(HasSubstr("is neither a directory nor a zip file")));
  EXPECT_THAT([&] { Model(model_directory, {.folds = "3"}).channels(); },
              testing::ThrowsMessage<Failure>(HasSubstr("fold_3")));
  EXPECT_EQ(nnunet_last_error_code(), NNUNET_ERROR_INVALID_INPUT);
  EXPECT_THAT([&] { Model(model_directory, {.device = "cpu", .memory = 1000}).channels(); },
              testing::Throws<Failure>(testing::Property(&Failure::get_code, NNUNET_ERROR_LIMIT_EXCEEDED)));
}

TEST_F(Library, ExternalProjectBuildsAgainstInstallation) {
  const fs::path build_directory = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  ASSERT_COMMAND_SUCCEEDS(fmt::format("cmake --install '{}' --prefix prefix", build_directory.string()));
  ASSERT_COMMAND_SUCCEEDS(
      "cmake -G Ninja -S \"$NNUNET_SOURCE/examples/library\" -B outside "
      "-DCMAKE_PREFIX_PATH=\"$PWD/prefix;$CONDA_PREFIX\""
      " && cmake --build outside");
  ASSERT_COMMAND_SUCCEEDS("outside/segment_itk model scan.nii from_itk.nii");
  EXPECT_EQ(read_mask({}, directory / "from_itk.nii", scan.geometry), expected);

  const Scan original_scan = read_scan({}, {}, std::array{scan_file}, 1);
  const auto [depth, height, width] = original_scan.image.shape;
  const Spacing spacing = original_scan.geometry.get_spacing();
  ASSERT_COMMAND_SUCCEEDS("prefix/bin/nnunet_predict -m model -i nnUNet_raw/*/imagesTs -o out");
  write_file(directory / "scan.raw", as_byte_view(original_scan.image.values));
  ASSERT_COMMAND_SUCCEEDS(fmt::format("outside/segment_raw model {} {} {} {} {} {} <scan.raw >mask.raw",
                                      width, height, depth, spacing[2], spacing[1], spacing[0]));
  EXPECT_EQ(as_string_view(read_file(directory / "mask.raw")),
            as_byte_view(read_mask_file(directory / "out/phantom_005.nii.gz").values));

  ASSERT_COMMAND_SUCCEEDS(
      "cmake -G Ninja -S \"$NNUNET_SOURCE/examples/training\" -B training -DCMAKE_PREFIX_PATH=\"$PWD/prefix\""
      " -DCMAKE_CXX_STANDARD=17 && cmake --build training && training/example_own_loop 1 3d_fullres 2 "
      "own_model");

  ASSERT_COMMAND_SUCCEEDS("LD_DEBUG=libs prefix/bin/nnunet_doctor");
  EXPECT_THAT(output, testing::AllOf(HasSubstr(is_plugin_enabled("libtorch") ? "Passed: The CPU engine"
                                                                             : "Passed: The DICOM"),
                                     testing::Not(HasSubstr(build_directory.string()))));
  ASSERT_COMMAND_SUCCEEDS(
      "bash -c '. prefix/share/bash-completion/completions/nnunet_predict; complete -p nnunet_predict;"
      " _nnunet nnunet_predict --dis; echo \"${COMPREPLY[*]}\"'");
  EXPECT_THAT(output, HasSubstr("--disable_tta --disable_progress_bar\n"));
}

TEST(LibraryOptions, ExtendedOptionsApplyTrustTrainerAndValidateStructSize) {
  static_assert(sizeof(nnunet_options) == 104, "programs compiled against 0.1.0 pass 104 bytes");
  const TemporaryDirectory directory;
  const UntrainedModel model(directory.get_workspace());
  model.write_fold(0, 1, {"nnUNetTrainerMish"});
  const std::string path = model.get_directory();
  EXPECT_THAT([&] { Model(path, {.device = "cpu"}).channels(); },
              testing::ThrowsMessage<Failure>(HasSubstr("trust_trainer")));
  EXPECT_THAT(Model(path, {.device = "cpu"}, {.trust_trainer = true}).channels(), ElementsAre("MRI"));

  struct {
    nnunet_extended_options current_options;
    std::int64_t future_member;
  } future_options{{.struct_size = sizeof future_options, .trust_trainer = 1}, 0};
  const auto load_model = [&] {
    const nnunet_options options{.device = "cpu"};
    nnunet_model* loaded_model = nullptr;
    const nnunet_status status =
        nnunet_load_extended(path.c_str(), &options, &future_options.current_options, &loaded_model);
    nnunet_free(loaded_model);
    return status;
  };
  EXPECT_EQ(load_model(), NNUNET_OK);
  future_options.future_member = 1;
  EXPECT_EQ(load_model(), NNUNET_FAILED);
  future_options.current_options.struct_size = 0;
  EXPECT_EQ(load_model(), NNUNET_FAILED);
  EXPECT_THAT(nnunet_last_error(), HasSubstr("struct_size is 0"));
}

TEST_F(Shell, CommandReferenceIsUpToDate) {
  if (!get_library_versions().contains("ONNX")) GTEST_SKIP() << "a build without nnunet_export_onnx";
  ASSERT_COMMAND_SUCCEEDS(
      "\"$NNUNET_SOURCE/scripts/command_reference.sh\" \"$(dirname \"$(command -v nnunet_train)\")\""
      " | diff - \"$NNUNET_SOURCE/docs/commands.md\"")
      << "Run ./run docs";
  ASSERT_COMMAND_SUCCEEDS("nnunet_train --version");
  EXPECT_THAT(output, HasSubstr("Back ends: CPU"));
}

}  // namespace
}  // namespace nnunet
