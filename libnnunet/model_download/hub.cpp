#include "model_download/hub.h"

#include "base/text.h"
#include "formats/hash.h"
#include "model_download/http.h"
#include "outputs/output_directory.h"
#include "platform/system.h"

namespace nnunet {
namespace {

constexpr std::string_view kModelPrefix = "models--", kDatasetPrefix = "datasets--";
constexpr std::uintmax_t kMaxIndexBytes = 64 << 20;
constexpr double kLockTimeoutSeconds = 3600;

fs::path get_repository_directory(const Hub& hub, std::string_view prefix, std::string repository) {
  return hub.cache_directory / (std::string(prefix) + repository.replace(repository.find('/'), 1, "--"));
}

fs::path get_snapshot_directory(const Hub& hub, const HubModel& model) {
  return get_repository_directory(hub, kModelPrefix, model.repository) / "snapshots" / model.revision;
}

struct RepositoryFile {
  std::string path;
  bool is_required;
};

// The optional files come first, so they have been requested if all required ones are cached.
std::vector<RepositoryFile> list_model_files(const HubModel& model) {
  const std::string prefix = fmt::format("{}/{}/", model.dataset, model.variant);
  std::vector<RepositoryFile> files{{"README.md", false},
                                    {"model_info.json", false},
                                    {"hub.yaml", false},
                                    {"dataset.yaml", false},
                                    {prefix + "dataset_fingerprint.json", false},
                                    {prefix + "plans.json", true},
                                    {prefix + "dataset.json", true}};
  for (const std::string& fold : model.folds)
    files.push_back({fmt::format("{}fold_{}/checkpoint_final.safetensors", prefix, fold), true});
  return files;
}

// For a large file, the hub reports the SHA-256 of its contents as a quoted X-Linked-Etag.
void verify_download(const fs::path& file, HttpHeaders headers) {
  std::string& expected_hash = headers["x-linked-etag"];
  std::erase(expected_hash, '"');
  if (expected_hash.size() != 64) return;
  const std::string actual_hash = compute_file_sha256(file);
  if (actual_hash == expected_hash) return;
  fs::remove(file);
  fail(ErrorCode::system, "the download has the SHA-256 {}; expected {}", actual_hash, expected_hash);
}

void download_repository_file(const Context& context, const Hub& hub, const HubModel& model,
                              const RepositoryFile& file) {
  const std::string versioned_path = model.revision + "/" + file.path;
  const fs::path target = get_snapshot_directory(hub, model) / file.path,
                 partial_file = get_repository_directory(hub, kModelPrefix, model.repository) / "blobs" /
                                (compute_sha256(versioned_path) + ".incomplete");
  fs::create_directories(partial_file.parent_path());
  try {
    verify_download(partial_file, download_file(context,
                                                fmt::format("{}/{}/resolve/{}", hub.endpoint,
                                                            model.repository, versioned_path),
                                                partial_file, {.is_immutable = true}));
  } catch (const RemoteFileMissing&) {
    if (file.is_required) throw;
    return;
  }
  fs::create_directories(target.parent_path());
  fs::rename(partial_file, target);
}

}  // namespace

Hub Hub::from_environment() {
  const auto get_variable = [](const char* name, const std::string& default_value) {
    const std::string value(get_environment_variable(name));
    return value.empty() ? default_value : value;
  };
  Hub hub;
  hub.endpoint = get_variable("HF_ENDPOINT", hub.endpoint);
  if (hub.endpoint.ends_with('/')) hub.endpoint.pop_back();
  hub.registry = get_variable("nnUNet_hub_registry", hub.registry);
  hub.cache_directory = get_variable("nnUNet_hub_cache", get_variable("HOME", ".") + "/.cache/nnunet_hub");
  hub.is_offline = std::ranges::contains(std::to_array<std::string_view>({"1", "on", "yes", "true"}),
                                         to_lower_case(get_environment_variable("HF_HUB_OFFLINE")));
  return hub;
}

HubIndex Hub::load_index(const Context& context) const {
  const fs::path directory = get_repository_directory(*this, kDatasetPrefix, validate_repository(registry)),
                 reference_file = directory / "refs" / "main";
  const auto get_index_file = [&](const std::string& commit) {
    return directory / "snapshots" / validate_commit_hash(commit) / "index.json";
  };
  const fs::path cached_file = fs::exists(reference_file)
                                   ? get_index_file(std::string(as_string_view(read_file(reference_file))))
                                   : fs::path();
  const bool is_cached = fs::exists(cached_file);
  require(is_cached || !is_offline, "HF_HUB_OFFLINE is set, and {} holds no index of {}",
          cache_directory.string(), registry);
  if (is_offline) return HubIndex(read_json(cached_file));
  try {
    return with_error_context("the index of " + registry, [&] {
      const ScratchDirectory scratch_directory(directory);
      const fs::path file = scratch_directory.get_path() / "index.json";
      HttpHeaders headers =
          download_file(context, fmt::format("{}/datasets/{}/resolve/main/index.json", endpoint, registry),
                        file, is_cached ? HttpOptions{.max_attempt_count = 1} : HttpOptions{});
      require(fs::file_size(file) <= kMaxIndexBytes, ErrorCode::limit_exceeded,
              "the file has {} bytes; the limit is {}", fs::file_size(file), kMaxIndexBytes);
      HubIndex index(read_json(file));
      const std::string& commit = headers["x-repo-commit"];
      copy_file_atomically(file, with_error_context("X-Repo-Commit", [&] { return get_index_file(commit); }));
      write_file(reference_file, commit);
      return index;
    });
  } catch (const Error&) {
    if (!is_cached) throw;
    context.log("Using the cached index, because of an error in {}", get_current_error().what());
  }
  return HubIndex(read_json(cached_file));
}

fs::path Hub::download_model(const Context& context, const HubModel& model) const {
  const fs::path snapshot_directory = get_snapshot_directory(*this, model);
  const std::vector<RepositoryFile> files = list_model_files(model);
  const auto missing_file = std::ranges::find_if(files, [&](const RepositoryFile& file) {
    return file.is_required && !fs::exists(snapshot_directory / file.path);
  });
  if (missing_file != files.end()) {
    require(!is_offline, "HF_HUB_OFFLINE is set, and {} is not cached",
            (snapshot_directory / missing_file->path).string());
    const DirectoryLock lock(get_repository_directory(*this, kModelPrefix, model.repository),
                             "another process is downloading this model",
                             {.timeout_seconds = kLockTimeoutSeconds});
    context.log("Downloading {} at {}", model.repository, model.revision);
    for (const RepositoryFile& file : files) {
      if (!fs::exists(snapshot_directory / file.path))
        with_error_context(file.path, [&] { download_repository_file(context, *this, model, file); });
    }
  }
  return snapshot_directory / model.dataset / model.variant;
}

fs::path Hub::copy_model(const Context& context, const HubModel& model, const fs::path& output_directory,
                         bool overwrite) const {
  download_model(context, model);
  const fs::path snapshot_directory = get_snapshot_directory(*this, model);
  OutputDirectory directory(output_directory, {"hub", overwrite});
  // The item is the whole variant, so folds from an earlier revision are removed.
  directory.write(
      model.dataset + "/" + model.variant,
      [&](const fs::path& staging_directory) {
        for (const RepositoryFile& file : list_model_files(model)) {
          if (fs::exists(snapshot_directory / file.path))
            copy_file_atomically(snapshot_directory / file.path, staging_directory / file.path);
        }
      },
      model.revision);
  return output_directory / model.dataset / model.variant;
}

void Hub::clear_cache() const {
  if (!fs::is_directory(cache_directory)) return;
  for (const std::string& name : list_directory(cache_directory)) {
    if (name.starts_with(kModelPrefix) || name.starts_with(kDatasetPrefix))
      fs::remove_all(cache_directory / name);
  }
}

}  // namespace nnunet
