#include <fmt/ranges.h>

#include "cli/console.h"
#include "cli/hub_options.h"
#include "cli/network_options.h"
#include "hub_package/package.h"

using namespace nnunet;

namespace {

// The options that all subcommands on the index share.
struct HubCommand : Command {
  Hub hub = Hub::from_environment();
  HubSelection selection;

  explicit HubCommand(std::string summary) : Command(std::move(summary)) {
    add_option("--registry", hub.registry, "the repository that holds the index");
  }

  Command& add_model_options() {
    return add_required_option("NAME", selection.name,
                               "a repository, or a dataset's short name, nnU-Net name or number")
        .add_option("--variant", selection.variant,
                    "any unique part of a variant's name, such as ResEncUNetL")
        .add_option("--revision", selection.revision, "a commit hash to use instead of the one in the index");
  }
};

// Logs to standard error, so that standard output holds only the result.
Context redirect_log(Context context) {
  context.on_log = print_error;
  return context;
}

void print_json(const Json& value) { fmt::println("{}", value.dump(2, ' ', /*ensure_ascii=*/true)); }

int run_search(int argc, char** argv) {
  HubCommand command("Lists the hub's models that match all filters.");
  HubQuery query;
  bool should_print_json = false;
  return command
      .add_option("WORDS", query.words,
                  "starts of words in a dataset's name, description, labels or channels")
      .add_option("--label", query.label, "part of a label's name")
      .add_option("--modality", query.modality, "such as CT, MRI or PET")
      .add_option("--channel", query.channel, "part of a channel's name")
      .add_option("--license", query.license, "part of the weights' licence")
      .add_option("--commercial", query.is_commercial, "exclude weights with a non-commercial licence")
      .add_option("--json", should_print_json, "print JSON")
      .run(argc, argv, [&](const Context& context) {
        const Json summaries = command.hub.load_index(redirect_log(context)).search_models(query);
        if (should_print_json) return print_json(summaries);
        for (const Json& summary : summaries) {
          const auto get_text = [&](const char* key) { return summary[key].get<std::string>(); };
          context.log(
              "{:24} {:40} {:8} {:3} labels  Dice {:5}  {}", get_text("short_name"), get_text("model"),
              get_text("modality"), summary["labels"].size(),
              summary["cv_dice"].is_number() ? fmt::format("{:.3f}", summary["cv_dice"].get<double>()) : "-",
              get_text("weights_license"));
        }
        if (summaries.empty()) context.log("No model matches");
      });
}

int run_info(int argc, char** argv) {
  HubCommand command("Prints a model's inputs, labels, scores, licence and citations as JSON.");
  bool is_json_requested = false;
  return command.add_model_options()
      .add_option("--json", is_json_requested, "accepted; the output is always JSON")
      .run(argc, argv, [&](const Context& context) {
        const HubIndex index = command.hub.load_index(redirect_log(context));
        print_json(index.describe_model(index.resolve_model(command.selection)));
      });
}

int run_download(int argc, char** argv) {
  HubCommand command("Downloads a model, and prints its directory.");
  fs::path output_directory;
  bool overwrite = false;
  return command.add_model_options()
      .add_option("-f", command.selection.folds,
                  "folds (default: all if the model has it, and otherwise 0 to 4)")
      .add_option("--to", output_directory, "also copy the model from the cache to this directory")
      .add_overwrite_option(overwrite)
      .run(argc, argv, [&](const Context& context) {
        const Context job_context = redirect_log(context);
        const Hub& hub = command.hub;
        const HubModel model = hub.load_index(job_context).resolve_model(command.selection);
        fmt::println(
            "{}", (output_directory.empty() ? hub.download_model(job_context, model)
                                            : hub.copy_model(job_context, model, output_directory, overwrite))
                      .string());
      });
}

int run_predict(int argc, char** argv) {
  HubCommand command("Segments images with a model of the hub. It mirrors tiles only with --tta.");
  PredictOptions options;
  bool should_mirror = false, is_classic = false;
  command.add_model_options()
      .add_option("--tta", should_mirror, "average mirrored tiles: up to 8 times slower")
      .add_option("--classic", is_classic, "accepted; there is one predictor");
  add_prediction_options(command, options);
  return command.run(argc, argv, [&](const Context& context) {
    options.pipeline.disable_mirroring = options.pipeline.disable_mirroring || !should_mirror;
    select_hub_model(context, command.hub, command.selection, options.pipeline.model);
    predict_files(context, options);
  });
}

int run_cache(int argc, char** argv) {
  std::string action;
  return Command("Prints the cache's directory, or removes the models in it.")
      .add_required_option("ACTION", action, "dir or rm")
      .run(argc, argv, [&](const Context&) {
        require(action == "dir" || action == "rm", "the action is {:?}; expected dir or rm", action);
        const Hub hub = Hub::from_environment();
        if (action == "rm") return hub.clear_cache();
        fmt::println("{}", hub.cache_directory.string());
      });
}

int run_package(int argc, char** argv) {
  std::string dataset;
  PackageOptions options;
  bool is_fp32_requested = false;
  return Command(
             "Writes a dataset's trained models as a hub repository. The first run writes dataset.yaml and "
             "hub.yaml: "
             "replace each TODO in them, and run it again.")
      .add_required_option("-d", dataset, "dataset name or ID")
      .add_required_option("-o", options.output_directory, "the repository's directory")
      .add_option("--variants", options.variants,
                  "model directories, as TRAINER__PLANS__CONFIGURATION (default: all that are complete)")
      .add_option("--fold-all-only", options.is_fold_all_only,
                  "package only the fold all, without a cross-validation")
      .add_option("--private-data", options.is_data_private, "the training data is not public")
      .add_option("--keep-fp32", is_fp32_requested, "accepted; weights are always stored in fp32")
      .add_overwrite_option(options.overwrite)
      .run(argc, argv, [&](const Context& context) {
        const Workspace workspace = Workspace::from_environment(context);
        package_models(context, workspace, workspace.resolve_dataset_name(dataset), options);
      });
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, int (*)(int, char**)> subcommands{
      {"search", run_search},   {"info", run_info},   {"download", run_download},
      {"predict", run_predict}, {"cache", run_cache}, {"package", run_package}};
  if (argc > 1 && subcommands.contains(argv[1])) {
    const auto run_subcommand = subcommands.at(argv[1]);
    std::string program_name = fmt::format("nnunet_hub {}", argv[1]);
    argv[1] = program_name.data();
    return run_subcommand(argc - 1, argv + 1);
  }
  std::string name;
  return Command("Finds, downloads and runs the models of nnU-Net's hub. Each subcommand has its own --help.")
      .add_required_option("SUBCOMMAND", name, "search, info, download, predict, cache or package")
      .run(std::min(argc, 2), argv, [&](const Context&) {
        fail(
            "the subcommand {:?} is not supported; expected search, info, download, predict, cache or "
            "package",
            name);
      });
}
