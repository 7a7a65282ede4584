// Fixtures, assertion macros and test data that all tests share.
#pragma once

#include <gmock/gmock.h>

#include "base/random.h"
#include "dataset/phantom.h"
#include "dataset/workspace.h"
#include "platform/plugin.h"

namespace nnunet {

// A new directory that is removed after the test.
class TemporaryDirectory {
 public:
  TemporaryDirectory() { fs::create_directory(path_); }

  const fs::path& get_path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }
  Workspace get_workspace() const {
    return {path_ / "nnUNet_raw", path_ / "nnUNet_preprocessed", path_ / "nnUNet_results"};
  }

 private:
  ScratchDirectory scratch_directory_{fs::temp_directory_path()};
  fs::path path_ =
      scratch_directory_.get_path() / "a tést";  // tests paths with a space and a non-ASCII character
};

// The directory of real datasets and nnU-Net's results: NNUNET_TEST_DATA, or `shared` beside the checkout.
fs::path get_test_data_directory();

#define SKIP_WITHOUT_TEST_DATA()                            \
  if (!fs::exists(get_test_data_directory() / "reference")) \
  GTEST_SKIP() << "no test data in " << get_test_data_directory()

#define SKIP_WITHOUT_GPU() \
  if (!is_gpu_present()) GTEST_SKIP() << "no GPU, or a build without CUDA"

#define SKIP_WITHOUT_PLUGIN(name) \
  if (!is_plugin_enabled(name)) GTEST_SKIP() << "a build without the " name " plug-in"

#define EXPECT_ERROR(statement, text) \
  EXPECT_THAT([&] { statement; }, testing::ThrowsMessage<Error>(testing::HasSubstr(text)))

// A context that appends its log lines to `log_text`.
struct LoggingContext : Context {
  std::string log_text;
  std::mutex mutex;
  LoggingContext();
};

Buffer<float> make_random_floats(Index element_count, Random& random);
double compute_max_difference(std::span<const float> a, std::span<const float> b);
double compute_relative_error(std::span<const float> actual,
                              std::span<const float> expected);  // in the 2-norm
Mask read_mask_file(const fs::path& file);
LabelScheme parse_label_scheme(const std::string& description);

// Links or converts the real dataset `name` into `workspace`, and returns its raw directory.
fs::path prepare_real_dataset(const Workspace& workspace, const std::string& name);

// Writes, plans and preprocesses Dataset001_Phantoms. Its networks have at most 16 features, so that they
// train in seconds. `dataset_keys` are added to dataset.json.
inline constexpr const char* kPhantomDatasetName = "Dataset001_Phantoms";
void prepare_phantoms(const Workspace& workspace, const PhantomOptions& options,
                      const Json& dataset_keys = Json::object());

}  // namespace nnunet
