// Tests small input files that declare excessive sizes. Each must be rejected with a specific error, within
// 1 s of CPU time and 300 MB of memory.
#include <libdeflate.h>

#include <bit>

#include "commands/trained_model_fixture.h"
#include "formats/zip.h"
#include "image/plugins/dicom_elements.h"

namespace nnunet {
namespace {

using namespace std::string_literals;

class InputLimits : public TrainedModelFixture {
 protected:
  void expect_command_rejected(const std::string& command, const std::string& expected_message) {
    // No ulimit under a sanitizer, which reserves terabytes of address space and runs slowly.
    const std::string ulimit_prefix = NNUNET_SANITIZED ? "" : "ulimit -t 1; ulimit -d 300000; ";
    EXPECT_EQ(run_command(fmt::format("({}{} --threads 2)", ulimit_prefix, command)), 1) << command << "\n"
                                                                                         << output;
    EXPECT_THAT(output, testing::HasSubstr(expected_message)) << command;
  }

  void expect_scan_rejected(const std::string& name, const std::string& bytes,
                            const std::string& expected_message) {
    write_file(directory / name, bytes);
    expect_command_rejected("nnunet_predict -m model -o mask.nii -i " + name, expected_message);
  }

  // Temporarily replaces the model's file `name` with `bytes`, and expects prediction to fail.
  void expect_model_rejected(const std::string& name, const std::string& bytes,
                             const std::string& expected_message) {
    const Bytes original_bytes = read_file(model_directory / name);
    write_file(model_directory / name, bytes);
    expect_command_rejected("nnunet_predict -m model -i nnUNet_raw/*/imagesTs -o out", expected_message);
    write_file(model_directory / name, as_string_view(original_bytes));
  }

  std::string make_small_image(const std::string& extension) const {
    write_mask(directory / ("small" + extension), Mask(1, {1, 3, 5}, 1), {{.shape = {1, 3, 5}}});
    return std::string(as_string_view(read_file(directory / ("small" + extension))));
  }

  std::string make_zip_bytes(const std::string& name, const std::string& bytes) const {
    ZipWriter archive(directory / "made.zip", true);
    archive.add_buffers(name, {bytes});
    archive.commit();
    return std::string(as_string_view(read_file(directory / "made.zip")));
  }
};

std::string repeat_string(const std::string& text, int repeat_count) {
  std::string result;
  for (int i = 0; i < repeat_count; ++i) result += text;
  return result;
}

TEST_F(InputLimits, RejectsOversizedImages) {
  train_model();
  std::string nifti = make_small_image(".nii");
  expect_scan_rejected("a.nii", nifti.replace(42, 6, repeat_string("\xff\x7f", 3)), "limit");
  expect_scan_rejected("a.nii", nifti.replace(42, 6, repeat_string("\x00\x07"s, 3)), "memory");
  expect_scan_rejected(
      "a.nrrd",
      "NRRD0004\ntype: short\ndimension: 3\nsizes: 9000 9000 9000\nendian: little\nencoding: gzip\n\n",
      "limit");
  expect_scan_rejected(
      "a.mha", "NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n",
      "limit");

  std::string png = make_small_image(".png");
  png.replace(16, 8, repeat_string("\x00\x0f\x00\x00"s, 2));
  png.replace(29, 4, as_byte_view(std::array{std::byteswap(libdeflate_crc32(0, &png[12], 17))}));
  expect_scan_rejected("a.png", png, "limit");

  const std::string dicom = DicomDataSet()
                                .add_element(tags::kSopClassUid, gdcm::VR::UI, "1.2.840.10008.5.1.4.1.1.2")
                                .add_element(tags::kSopInstanceUid, gdcm::VR::UI, "2.25.1")
                                .encode_file();
  expect_scan_rejected("a.dcm", dicom + "\x09\0\x01\x10OB\0\0\0\0\0\xf0"s, "truncated");
  expect_scan_rejected(
      "a.dcm",
      dicom + repeat_string("\x08\0\x40\x11SQ\0\0\xff\xff\xff\xff\xfe\xff\0\xe0\xff\xff\xff\xff"s, 100'000),
      "damaged");
}

TEST_F(InputLimits, RejectsOversizedModels) {
  train_model();
  const auto make_modified_json = [&](const std::string& name, const std::string& key_path,
                                      const Json& value) {
    Json json = read_json(model_directory / name);
    json[Json::json_pointer(key_path)] = value;
    return json.dump();
  };
  const std::string configuration_path = "/configurations/3d_fullres/",
                    arch_kwargs_path = configuration_path + "architecture/arch_kwargs/";
  expect_model_rejected(
      "plans.json", make_modified_json("plans.json", configuration_path + "patch_size", {1024, 1024, 1024}),
      "limit");
  expect_model_rejected("plans.json",
                        make_modified_json("plans.json", arch_kwargs_path + "features_per_stage/0", 1 << 20),
                        "4096");
  expect_model_rejected("plans.json",
                        make_modified_json("plans.json", arch_kwargs_path + "n_conv_per_stage/0", 1 << 30),
                        "not a whole number from");
  expect_model_rejected("plans.json", repeat_string("[", 1 << 20), "nested");
  expect_model_rejected("dataset.json", make_modified_json("dataset.json", "/labels/bright", 1 << 30),
                        "32766");
  Json oversized_object = Json::object();
  for (int i = 0; i < 5000; ++i) oversized_object[i == 0 ? "background" : std::to_string(i) + "a"] = i;
  expect_model_rejected("dataset.json", make_modified_json("dataset.json", "/labels", oversized_object),
                        "4096");
  expect_model_rejected("dataset.json",
                        make_modified_json("dataset.json", "/channel_names", oversized_object), "1024");

  const std::string checkpoint = "fold_0/checkpoint_final.pth";
  expect_model_rejected(checkpoint, make_zip_bytes("a/data.pkl", "\x80\x04\x8e\0\0\0\0\0\1\0\0"s),
                        "cut short");
  expect_model_rejected(checkpoint,
                        make_zip_bytes("a/data.pkl", "\x80\x02" + repeat_string("Nq\1", 3'000'000) + "N."),
                        "limit");
  // Each pickled tuple references the previous one twice, so the expanded value has 2^50 elements.
  expect_model_rejected(checkpoint,
                        make_zip_bytes("a/data.pkl", "\x80\x02}X\x09\0\0\0init_args]q\0"s +
                                                         repeat_string("h\0\x86q\0"s, 50) + "s."),
                        "too");
}

TEST_F(InputLimits, RejectsOversizedArchivesAndRecipes) {
  std::string archive = make_zip_bytes("Dataset001_A/a/fold_0/a.pth", repeat_string("a", 1000));
  for (const std::size_t offset : {std::size_t{22}, archive.find("PK\1\2") + 24})
    archive.replace(offset, 4, "\0\0\0\xf0"s);
  write_file(directory / "a.zip", archive);
  expect_command_rejected("nnunet_install_pretrained_model_from_zip a.zip", "past the limit");

  prepare_phantoms(directory.get_workspace(), {.case_count = 5});
  std::string recipe = "a0: &a0 [1, 1]\n";
  for (int i = 1; i < 30; ++i) recipe += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  write_file(directory / "a.yaml", recipe);
  expect_command_rejected("nnunet_train 1 3d_fullres 0 -tr a.yaml", "too many values");
}

}  // namespace
}  // namespace nnunet
