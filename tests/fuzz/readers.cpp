// libFuzzer's entry point. The environment variable NNUNET_FUZZ selects the reader. A reader may reject any
// input, but only by throwing an exception.
#include <map>
#include <ranges>

#include "backends/backend.h"
#include "dataset/description.h"
#include "evaluate/postprocess.h"
#include "formats/gzip.h"
#include "formats/npz.h"
#include "helpers/legacy_pth.h"
#include "model_archive/model_archive.h"
#include "model_archive/redaction.h"
#include "models/checkpoint.h"
#include "planning/presets.h"
#include "preprocess/store.h"

namespace nnunet {
namespace {

// Limits the element count that a file header may declare, as the commands do with their memory budget.
constexpr Index kMaxFuzzedElementCount = 1 << 20;

fs::path get_scratch_path(const std::string& name) {
  static const ScratchDirectory directory(fs::temp_directory_path());
  return directory.get_path() / name;
}

fs::path write_scratch_file(const std::string& name, std::string_view bytes) {
  std::ofstream(get_scratch_path(name), std::ios::binary) << bytes;
  return get_scratch_path(name);
}

template <class Function>
void run_ignoring_errors(Function function) {
  try {
    function();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): invalid input is expected to throw
  }
}

const TrainingConfig& get_small_training_config() {
  static const TrainingConfig training_config{
      build_network({.stages = {{2, {1, 3, 3}, {1, 1, 1}, 1, 1}, {2, {1, 3, 3}, {1, 2, 2}, 1, 1}}}, 1, 3,
                    {1, 4, 4}),
      1,
      {},
      {1}};
  return training_config;
}

void fuzz_pickle(std::string_view bytes) {
  const Pickle parsed_input(bytes);
  run_ignoring_errors([&] { parsed_input.get_root().to_json(); });
  const fs::path file = write_scratch_file("case.pkl", bytes);
  run_ignoring_errors([&] { read_postprocessing(file, {.declared_values = {0, 1, 2}}); });
  run_ignoring_errors([&] { read_class_locations(file); });
  read_case_geometry(file, {});
}

void write_seed_checkpoint(const fs::path& file) {
  const Buffer<float> weights = get_small_training_config().network.make_initial_weights(1);
  write_checkpoint(file, get_small_training_config(), {weights, {.slots = {weights}}},
                   {"nnUNetTrainer", 1, {0, 1}}, 0.01);
}

void fuzz_checkpoint_file(const fs::path& path) {
  run_ignoring_errors([&] { write_redacted_checkpoint(path, get_scratch_path("redacted.pth")); });
  const CheckpointFile file(path);
  const Graph& network = get_small_training_config().network;
  TrainingState state{Buffer<float>(network.weight_count, 0)};
  run_ignoring_errors([&] { file.get_mirror_axes(3); });
  run_ignoring_errors([&] { file.read_weights(network); });
  run_ignoring_errors([&] { file.read_optimizer_state(network, {}); });
  file.load_pretrained(network, {true, true}, {}, state);
}

void fuzz_safetensors(std::string_view bytes) {
  // A mutation that changes the length of the JSON would only make the offsets invalid, so JSON is also tried
  // alone.
  if (!bytes.starts_with('{'))
    return fuzz_checkpoint_file(write_scratch_file("checkpoint.safetensors", bytes));
  const fs::path file = write_scratch_file("case_properties.json", bytes);
  run_ignoring_errors([&] { read_postprocessing(file, {.declared_values = {0, 1, 2}}); });
  run_ignoring_errors([&] { read_class_locations(file); });
  read_case_geometry(file, {});
}

// `bytes` replaces one of the store's files, which its length selects.
void fuzz_sampling_store(std::string_view bytes) {
  constexpr std::array kFileNames{"meta.json", "indptr.npy", "class_id.npy",
                                  "count.npy", "base.npy",   "shape.npy"};
  const fs::path directory = get_scratch_path(kSamplingStoreName);
  const std::string name = "case";
  write_sampling_store({.thread_count = 1}, directory, {&name, 1}, 0,
                       [](Index) { return SampledCase{{2, 3, 4}, {{{"", {1}}, {{0, 1, 2}, {1, 2, 3}}}}}; });
  write_file(directory / kFileNames[bytes.starts_with('{') ? 0 : 1 + bytes.size() % 5], bytes);
  SamplingStore(directory).read_locations(name, {2, 3, 4});
}

// `bytes` is the data.pkl inside the archive, since a mutated zip would only fail its checksum.
void fuzz_checkpoint_pickle(std::string_view bytes) {
  const PickleGraph parsed_input(bytes);
  const std::string storage(1024, '\1');
  const fs::path path = get_scratch_path("checkpoint.pth");
  ZipWriter archive(path, false);
  archive.add_buffers("archive/data.pkl", {bytes});
  for (int key = 0; key < 32; ++key) archive.add_buffers(fmt::format("archive/data/{}", key), {storage});
  archive.commit();
  fuzz_checkpoint_file(path);
}

// `bytes` is an .npy file, an .npz file or a model archive.
void fuzz_zip(std::string_view bytes) {
  if (!bytes.starts_with("PK")) {
    parse_npy(bytes).to_buffer<float>();
    return;
  }
  const fs::path file = write_scratch_file("case.npz", bytes);
  run_ignoring_errors(
      [&] { install_models(file, ScratchDirectory(get_scratch_path("")).get_path(), false); });
  NpzReader reader(file, "probabilities");
  Buffer<float> values(std::min(compute_element_count(reader.get_shape()), kMaxFuzzedElementCount));
  reader.read(0, values);
}

// `bytes` is parsed as plans and as dataset.json if it starts with '{', otherwise as a YAML recipe.
void fuzz_plans(std::string_view bytes) {
  if (!bytes.starts_with('{')) {
    Recipe::load(write_scratch_file("recipe.yaml", bytes));
    return;
  }
  const Json parsed_input = parse_json(bytes);
  run_ignoring_errors([&] { DatasetDescription(parsed_input).labels.get_output_channels(); });
  const Plans plans(parsed_input, "");
  for (const std::string& name : plans.get_configuration_names()) {
    run_ignoring_errors([&] {
      const Configuration configuration = plans.get_configuration(name);
      configuration.compute_target_shape({10, 10, 10}, {1, 1, 1});
      get_cpu_backend().find_unsupported_operation(
          build_network(configuration.architecture, 1, 3, configuration.patch_size));
    });
  }
}

void fuzz_image(const std::string& extension, std::string_view bytes) {
  const fs::path file = write_scratch_file("case" + extension, bytes);
  const ImageReader reader =
      ImageReader::from_name(bytes.size() % 2 == 0 ? "NibabelIOWithReorient" : "SimpleITKIOWithReorient");
  const ImageGeometry geometry = read_image_geometry(reader, file);
  if (geometry.channel_count * compute_voxel_count(geometry.stored_grid.shape) > kMaxFuzzedElementCount)
    return;
  run_ignoring_errors([&] { read_mask(reader, file, geometry); });
  static const Context context;
  read_scan(context, reader, std::array{file}, 0);
}

void write_seeds(const std::string& reader_name, const fs::path& seed_directory) {
  const auto write_masks = [&](std::initializer_list<const char*> extensions, const Shape& shape) {
    Mask mask(1, shape);
    std::ranges::fill(mask.values, 1);
    for (const char* extension : extensions)
      write_mask(seed_directory / fmt::format("seed{}", extension), mask, {{.shape = shape}});
  };
  if (reader_name == "nifti") write_masks({".nii", ".nii.gz"}, {2, 3, 4});
  if (reader_name == "picture") write_masks({".png", ".tif"}, {1, 3, 4});
  if (reader_name == "text_header") write_masks({".nrrd", ".mha"}, {2, 3, 4});
  if (reader_name == "pickle") write_postprocessing(seed_directory / "seed", {{{"a", {1}}}});
  if (reader_name == "plans")
    write_file(seed_directory / "seed", " " + Recipe::load("nnUNetTrainerDA5").json.dump());
  if (reader_name == "checkpoint") {
    write_seed_checkpoint(get_scratch_path("seed.pth"));
    write_file(seed_directory / "seed",
               as_string_view(ZipReader(get_scratch_path("seed.pth")).read("archive/data.pkl")));
  }
  if (reader_name == "legacy_checkpoint") {
    write_seed_checkpoint(get_scratch_path("seed.pth"));
    write_file(seed_directory / "seed", convert_to_legacy_pth(get_scratch_path("seed.pth")));
  }
  if (reader_name == "safetensors") write_seed_checkpoint(seed_directory / "seed.safetensors");
  if (reader_name == "sampling_store") {
    write_file(seed_directory / "seed.json",
               R"({"version": 1, "identifiers": ["case"], "class_keys": [1], "num_coordinates": 2})");
    write_npy(seed_directory / "seed.npy",
              {ElementType::from_type<Index>(), {1}, as_byte_view(std::array<Index, 1>{1})});
  }
  if (reader_name != "zip") return;
  NpzWriter npz_writer(seed_directory / "seed.npz", "probabilities", std::array<Index, 2>{2, 3});
  npz_writer.append(std::array<float, 6>{});
  npz_writer.commit();
  write_file(seed_directory / "seed.npy",
             as_string_view(ZipReader(seed_directory / "seed.npz").read("probabilities.npy")));
  ZipWriter model_archive(seed_directory / "seed.zip", true);
  model_archive.add_buffers("Dataset001_A/a__b__2d/plans.json", {"{}"});
  model_archive.add_buffers("Dataset001_A/a__b__2d/fold_0/checkpoint_final.pth", {"a"});
  model_archive.commit();
}

using FuzzTarget = std::function<void(std::string_view)>;

FuzzTarget select_fuzz_target() {
  const std::map<std::string, FuzzTarget> targets{
      {"pickle", fuzz_pickle},
      {"checkpoint", fuzz_checkpoint_pickle},
      {"legacy_checkpoint",
       [](std::string_view bytes) { fuzz_checkpoint_file(write_scratch_file("legacy.pth", bytes)); }},
      {"safetensors", fuzz_safetensors},
      {"sampling_store", fuzz_sampling_store},
      {"zip", fuzz_zip},
      {"plans", fuzz_plans},
      {"nifti", [](std::string_view bytes) { fuzz_image(is_gzip(bytes) ? ".nii.gz" : ".nii", bytes); }},
      {"picture",
       [](std::string_view bytes) { fuzz_image(bytes.starts_with('\x89') ? ".png" : ".tif", bytes); }},
      {"text_header",
       [](std::string_view bytes) { fuzz_image(bytes.starts_with("NRRD") ? ".nrrd" : ".mha", bytes); }},
      {"dicom", std::bind_front(fuzz_image, ".dcm")}};
  const std::string name = std::getenv("NNUNET_FUZZ");
  if (const char* directory = std::getenv("NNUNET_FUZZ_SEEDS")) write_seeds(name, directory);
  return targets.at(name);
}

FuzzTarget selected_target;

}  // namespace
}  // namespace nnunet

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  nnunet::selected_target = nnunet::select_fuzz_target();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  nnunet::run_ignoring_errors([&] { nnunet::selected_target({data, size}); });
  return 0;
}
// NOLINTEND(readability-identifier-naming)
