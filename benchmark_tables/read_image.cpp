// Dumps an image's geometry and voxel values, for comparison with other image readers.
#include "cli/command.h"
#include "formats/json.h"
#include "image/io.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path image_path, output_file;
  std::string reader_name = "SimpleITKIO";
  return Command(
             "Prints an image's grid as JSON, and writes its values as raw floats, for other readers to "
             "check.")
      .add_required_option("IMAGE", image_path, "a file or a DICOM series")
      .add_required_option("VALUES", output_file, "the file to write")
      .add_option("--reader", reader_name, "one of the reference's")
      .run(argc, argv, [&](const Context& context) {
        const Scan scan = read_scan(context, ImageReader::from_name(reader_name), std::array{image_path}, 0);
        const Grid& grid = scan.geometry.stored_grid;
        write_file(output_file, as_byte_view(scan.image.values));
        context.log("{}", Json{{"shape", grid.shape},
                               {"spacing", grid.spacing},
                               {"origin", grid.origin},
                               {"axes", grid.directions},
                               {"placed", grid.has_position}}
                              .dump());
      });
}
