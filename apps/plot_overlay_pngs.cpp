#include "cli/command.h"
#include "report/overlay.h"

using namespace nnunet;

int main(int argc, char** argv) {
  std::string dataset;
  OverlayOptions options;
  return Command("Draws each training case's labels over its most informative slice.")
      .add_required_option("-d", dataset, "dataset")
      .add_required_option("-o", options.output_directory, "the directory for the pictures")
      .add_option("-channel_idx", options.channel_index, "the channel to show")
      .add_option("--use_raw", options.use_raw, "use the raw cases instead of the preprocessed ones")
      .add_option("-p", options.plans_name, "plans")
      .add_option("-c", options.configuration, "configuration (default: 3d_fullres, or else 2d)")
      .add_option("-overlay_intensity", options.overlay_intensity, "strength of the colours, from 0 to 1")
      .add_overwrite_option(options.overwrite)
      .add_worker_option("-np")
      .run(argc, argv, [&](const Context& context) {
        const Workspace workspace = Workspace::from_environment(context);
        plot_overlays(context, workspace, workspace.resolve_dataset_name(dataset), options);
      });
}
