#include "cli/planning_options.h"

using namespace nnunet;

int main(int argc, char** argv) {
  Command command("Checks datasets and measures their sizes, spacings and intensities.");
  FingerprintArguments fingerprint_arguments(command);
  command.add_worker_option("-np");
  return run_on_datasets(command, argc, argv,
                         [&](const Context& context, const Workspace& workspace, const std::string& dataset) {
                           fingerprint_arguments.run(context, workspace, dataset);
                         });
}
