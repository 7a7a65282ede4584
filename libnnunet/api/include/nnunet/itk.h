// Segments an itk::Image. Header-only: it compiles against the caller's ITK, version 5.2 or later.
#pragma once

#include <itkImage.h>
#include <nnunet/model.h>

#include <algorithm>

namespace nnunet {

// `channels` holds one image per input channel of the model, all on one grid. The mask has the same grid.
template <class Pixel, unsigned kDimensions>
auto predict(Model& model, const std::vector<const itk::Image<Pixel, kDimensions>*>& channels,
             const std::function<bool(double done)>& progress = {}) {
  static_assert(kDimensions == 2 || kDimensions == 3);
  if (channels.empty()) throw Failure("the list of channels is empty; expected one image per input channel");
  const auto& first = *channels[0];
  const auto region = first.GetLargestPossibleRegion();
  std::vector<float> values;
  values.reserve(channels.size() * region.GetNumberOfPixels());
  for (const auto* channel : channels) {
    if (channel->GetBufferedRegion() != region || channel->GetBufferPointer() == nullptr ||
        !channel->GetSpacing().GetVnlVector().is_equal(first.GetSpacing().GetVnlVector(), 1e-4) ||
        !channel->GetDirection().GetVnlMatrix().is_equal(first.GetDirection().GetVnlMatrix(), 1e-4) ||
        channel->GetOrigin().EuclideanDistanceTo(first.GetOrigin()) > 0.1 * first.GetSpacing()[0])
      throw Failure("every channel must be fully buffered, on one grid (region, spacing, direction, origin)");
    values.insert(values.end(), channel->GetBufferPointer(),
                  channel->GetBufferPointer() + region.GetNumberOfPixels());
  }

  ImageView view{};
  view.dimensions = kDimensions;
  view.channels = static_cast<int>(channels.size());
  view.values = values.data();
  for (unsigned i = 0; i < kDimensions; ++i) {
    view.size[i] = static_cast<std::int64_t>(region.GetSize(i));
    view.spacing[i] = first.GetSpacing()[i];
    for (unsigned j = 0; j < kDimensions; ++j) view.direction[3 * i + j] = first.GetDirection()[i][j];
  }
  const Segmentation result = model.predict(view, {false, progress});

  auto mask = itk::Image<std::uint16_t, kDimensions>::New();
  mask->CopyInformation(&first);
  mask->SetRegions(region);
  mask->Allocate();
  std::copy(result.labels.begin(), result.labels.end(), mask->GetBufferPointer());
  return mask;
}

template <class Pixel, unsigned kDimensions>
auto predict(Model& model, const itk::Image<Pixel, kDimensions>& image,
             const std::function<bool(double done)>& progress = {}) {
  return predict(model, std::vector{&image}, progress);
}

}  // namespace nnunet
