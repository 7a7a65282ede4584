// Tests the hub client against a loopback server that the test starts.
#include "model_download/hub.h"

#include "commands/trained_model_fixture.h"
#include "formats/hash.h"
#include "helpers/loopback_server.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char *kRevision = "0123456789abcdef0123456789abcdef01234567",
                     *kVariant = "nnUNetTrainer__nnUNetPlans__3d_fullres";

Json make_index() {
  const Json record{
      {"repo_id", "owner/phantoms"},
      {"revision", kRevision},
      {"tier", "official"},
      {"dataset", "phantoms"},
      {"nnunet_dataset", kPhantomDatasetName},
      {"weights_license", "CC-BY-NC-4.0"},
      {"best_variant", kVariant},
      {"default_variant", "a__b__2d"},
      {"variants", {{kVariant, {{"has_fold_all", true}}}, {"a__b__2d", {{"has_fold_all", false}}}}}};
  const Json dataset{{"short_name", "phantoms"},           {"description", "Synthetic ellipsoids"},
                     {"labels", {{"a", "Left kidney"}}},   {"channel_names", {{"0", "T1"}}},
                     {"imaging_modality", {{"0", "MRI"}}}, {"models", {"owner/phantoms"}}};
  return {{"schema_version", 2}, {"datasets", {{"phantoms", dataset}}}, {"models", Json::array({record})}};
}

TEST(HubIndex, ResolvesNamesVariantsAndFolds) {
  const HubIndex index(make_index());
  for (const char* name : {"Phantoms", "dataset001_phantoms", "1", "Dataset001"}) {
    EXPECT_EQ(index.resolve_model({name}).variant, kVariant);
    EXPECT_THAT(index.resolve_model({name}).folds, ElementsAre("all"));
  }
  EXPECT_THAT(index.resolve_model({"owner/phantoms"}).folds, ElementsAre("0", "1", "2", "3", "4"));
  EXPECT_EQ(index.resolve_model({"phantoms", "2D"}).variant, "a__b__2d");
  EXPECT_ERROR(index.resolve_model({"phantoms", "__"}), "matches 2 variants");
  EXPECT_ERROR(index.resolve_model({"phantom"}), "did you mean phantoms");
  EXPECT_ERROR(index.resolve_model({"owner/other"}), "no model");
}

TEST(HubIndex, RejectsPathsAndUnpinnedRevisions) {
  for (const auto& [key, value] : {std::pair{"revision", "main"}, {"nnunet_dataset", "../x"}}) {
    Json json = make_index();
    json["models"][0][key] = value;
    EXPECT_ERROR(HubIndex(json).resolve_model({"phantoms"}), value);
  }
}

TEST(HubIndex, SearchAppliesEveryFilter) {
  const HubIndex index(make_index());
  for (const HubQuery& query : {HubQuery{},
                                {.words = {"kid", "ELLIPS"}},
                                {.label = "idney", .channel = "t1", .license = "cc-by", .modality = "mri"}})
    EXPECT_EQ(index.search_models(query).size(), 1);
  for (const HubQuery& query : {HubQuery{.words = {"idney"}},
                                {.label = "liver"},
                                {.channel = "CT"},
                                {.license = "MIT"},
                                {.modality = "CT"},
                                {.is_commercial = true}})
    EXPECT_EQ(index.search_models(query).size(), 0);
}

// Serves the files under "repository". Checkpoints are redirected, and each of `faults` spoils one response.
class HubServer : public TrainedModelFixture {
 protected:
  enum class Fault : std::uint8_t { rate_limit, truncation, corruption, forbidden };

  std::string handle_request(const std::string& request) {
    const std::scoped_lock lock(mutex);
    const std::string path = request.substr(4, request.find(' ', 4) - 4),
                      prefix = fmt::format("/owner/phantoms/resolve/{}/", kRevision);
    if (is_unavailable) return make_http_response(503, "");
    if (path == "/datasets/MIC-DKFZ/nnUNet_hub/resolve/main/index.json")
      return make_http_response(200, make_index().dump(), fmt::format("X-Repo-Commit: {}\r\n", kRevision));
    if (path == "/storage") return send_checkpoint(request);
    const fs::path file = directory / "repository" / path.substr(std::min(prefix.size(), path.size()));
    if (!path.starts_with(prefix) || !fs::is_regular_file(file)) return make_http_response(404, "");
    if (file.extension() != ".safetensors") return make_http_response(200, as_string_view(read_file(file)));
    checkpoint = as_string_view(read_file(file));
    return make_http_response(
        302, "moved",
        fmt::format("Location: /storage\r\nX-Linked-Etag: \"{}\"\r\n", compute_sha256(checkpoint)));
  }

  std::string send_checkpoint(const std::string& request) {
    const std::size_t range_offset = request.find("Range: bytes=");
    const std::size_t offset =
        range_offset == std::string::npos ? 0 : std::stoul(request.substr(range_offset + 13));
    requested_offsets.push_back(offset);
    std::string response = make_http_response(
        offset > 0 ? 206 : 200, checkpoint.substr(offset),
        fmt::format("Content-Range: bytes {}-{}/{}\r\n", offset, checkpoint.size() - 1, checkpoint.size()));
    if (requested_offsets.size() > faults.size()) return response;
    const Fault fault = faults[requested_offsets.size() - 1];
    if (fault == Fault::rate_limit) return make_http_response(429, "", "Retry-After: 1\r\n");
    if (fault == Fault::forbidden) return make_http_response(403, "");
    response.pop_back();
    return fault == Fault::corruption ? response + '?' : response;
  }

  // The lock orders the change before the server thread's next request.
  template <class T>
  void set_server_state(T& member, const T& value) {
    const std::scoped_lock lock(mutex);
    member = value;
  }

  void write_placeholder_model() const {
    for (const char* name : {"plans.json", "dataset.json", "fold_all/checkpoint_final.safetensors"})
      write_file(variant_directory / name, "0123456789");
  }

  fs::path variant_directory = directory / "repository" / kPhantomDatasetName / kVariant;
  std::mutex mutex;
  std::string checkpoint;
  std::vector<Fault> faults;
  std::vector<std::size_t> requested_offsets;
  bool is_unavailable = false;
  LoopbackServer server{[this](const std::string& request) { return handle_request(request); }};
  Hub hub{.endpoint = fs::path(server.get_url("")).parent_path(), .cache_directory = directory / "cache"};
  HubModel model = HubIndex(make_index()).resolve_model({"phantoms"});
  fs::path cached_checkpoint = hub.cache_directory / "models--owner--phantoms/snapshots" / kRevision /
                               kPhantomDatasetName / kVariant / "fold_all/checkpoint_final.safetensors";
};

TEST_F(HubServer, RetriesAndResumes) {
  write_placeholder_model();
  set_server_state(faults, {Fault::rate_limit, Fault::truncation});
  LoggingContext context;
  hub.download_model(context, model);
  EXPECT_EQ(as_string_view(read_file(cached_checkpoint)), "0123456789");
  EXPECT_THAT(context.log_text, HasSubstr("Retrying in 1 s"));
  EXPECT_THAT(context.log_text, HasSubstr("Retrying in 2 s"));
  const std::scoped_lock lock(mutex);
  EXPECT_THAT(requested_offsets, ElementsAre(0, 0, 9));
}

TEST_F(HubServer, FailedDownloadLeavesNoCheckpointAndIsContinuedLater) {
  write_placeholder_model();
  set_server_state(faults, {Fault::corruption, Fault::truncation, Fault::forbidden});
  EXPECT_ERROR(hub.download_model({}, model), "SHA-256");
  EXPECT_ERROR(hub.download_model({}, model), "403");
  EXPECT_FALSE(fs::exists(cached_checkpoint));
  hub.download_model({}, model);
  EXPECT_EQ(as_string_view(read_file(cached_checkpoint)), "0123456789");
  model.folds = {"3"};
  EXPECT_ERROR(hub.download_model({}, model), "fold_3/checkpoint_final.safetensors");
  const std::scoped_lock lock(mutex);
  EXPECT_THAT(requested_offsets, ElementsAre(0, 0, 9, 9));
}

TEST_F(HubServer, CommandsPredictOnlineAndFromCache) {
  train_model();
  const std::string environment = fmt::format(
                        "export HF_ENDPOINT={} nnUNet_hub_cache=cache HF_HUB_OFFLINE=0 && ", hub.endpoint),
                    files = fmt::format(" -i '{}' -o ", scan_file.string());
  ASSERT_COMMAND_SUCCEEDS(
      fmt::format("nnunet_predict -m model --disable_tta{0}expected.nii.gz && "
                  "nnunet_convert_checkpoints_to_safetensors -i model/ && "
                  "mkdir -p '{1}' && cp model/*.json '{1}' && cp -r model/fold_0 '{1}/fold_all'",
                  files, variant_directory.string()));
  EXPECT_COMMAND_FAILS(environment + "HF_HUB_OFFLINE=1 nnunet_hub search", "holds no index");
  ASSERT_COMMAND_SUCCEEDS(environment + "nnunet_hub search kidney && nnunet_hub info 1");
  EXPECT_THAT(output, testing::AllOf(HasSubstr("owner/phantoms"), HasSubstr("Left kidney")));
  ASSERT_COMMAND_SUCCEEDS(environment + "nnunet_hub predict phantoms" + files + "online.nii.gz");
  set_server_state(is_unavailable, true);
  ASSERT_COMMAND_SUCCEEDS(environment + "nnunet_predict -m hub:phantoms --disable_tta" + files +
                          "cached.nii.gz");
  ASSERT_COMMAND_SUCCEEDS(environment +
                          "nnunet_predict -m \"$(nnunet_hub download phantoms --to copy)\" --disable_tta" +
                          files + "copied.nii.gz");
  for (const char* name : {"online.nii.gz", "cached.nii.gz", "copied.nii.gz"})
    EXPECT_EQ(read_mask_file(directory / name), read_mask_file(directory / "expected.nii.gz"));
  ASSERT_COMMAND_SUCCEEDS(environment + "touch cache/notes.txt && nnunet_hub cache rm");
  EXPECT_THAT(list_directory(hub.cache_directory), ElementsAre("notes.txt"));
  EXPECT_COMMAND_FAILS(environment + "nnunet_hub upload directory", "\"upload\" is not supported");
}

}  // namespace
}  // namespace nnunet
