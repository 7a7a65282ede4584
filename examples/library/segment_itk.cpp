// Reads a NIfTI file with ITK, segments it, and writes the mask.
#include <itkImageFileReader.h>
#include <itkImageFileWriter.h>
#include <itkNiftiImageIOFactory.h>
#include <nnunet/itk.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: segment_itk MODEL SCAN MASK");
  itk::NiftiImageIOFactory::RegisterOneFactory();
  nnunet::Model model(argv[1]);
  const auto scan = itk::ReadImage<itk::Image<float, 3>>(argv[2]);
  const auto mask = nnunet::predict(model, *scan, [](double completed_fraction) {
    std::cout << static_cast<int>(100 * completed_fraction) << "%\n";
    return true;  // false would cancel
  });
  itk::WriteImage(mask, argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
