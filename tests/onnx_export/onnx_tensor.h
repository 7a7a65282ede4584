// A tensor of any rank, with naive versions of ONNX's general operators.
#pragma once

#include <numeric>
#include <ranges>

#include "helpers/helpers.h"

namespace nnunet {

struct OnnxTensor {
  using Position = std::vector<Index>;

  std::vector<Index> shape;
  Buffer<float> values;

  static OnnxTensor from_image(const Image& image) {
    return {{1, image.channel_count, image.shape[0], image.shape[1], image.shape[2]}, image.values};
  }
  Image to_image() const { return {shape.at(1), {shape.at(2), shape.at(3), shape.at(4)}, values}; }

  static OnnxTensor generate(const std::vector<Index>& result_shape,
                             const std::function<float(Position)>& compute_value) {
    OnnxTensor result{result_shape};
    Position position(result_shape.size());
    for (Index i = 0; i < compute_element_count(result_shape); ++i) {
      result.values.push_back(compute_value(position));
      for (const auto [coordinate, size] : std::views::reverse(std::views::zip(position, result_shape))) {
        coordinate = (coordinate + 1) % size;
        if (coordinate > 0) break;
      }
    }
    return result;
  }

  // Broadcasts over leading axes and axes of size 1.
  float get_value(const Position& position) const {
    Index offset = 0;
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
      offset =
          offset * shape[axis] + (shape[axis] == 1 ? 0 : position.at(position.size() - shape.size() + axis));
    return values.at(offset);
  }

  OnnxTensor combine(const OnnxTensor& other, const std::function<float(float, float)>& operation) const {
    return generate(shape, [&](const Position& position) {
      return operation(get_value(position), other.get_value(position));
    });
  }

  // In `sizes`, 0 keeps an axis's size and -1 takes the remaining elements.
  OnnxTensor reshape(std::vector<Index> sizes) const {
    for (std::size_t axis = 0; axis < sizes.size(); ++axis)
      sizes[axis] = sizes[axis] == 0 ? shape.at(axis) : sizes[axis];
    std::ranges::replace(
        sizes, -1,
        std::ssize(values) / -std::accumulate(sizes.begin(), sizes.end(), Index{1}, std::multiplies()));
    return {sizes, values};
  }

  OnnxTensor transpose(const std::vector<Index>& permutation) const {
    std::vector<Index> result_shape;
    for (const Index axis : permutation) result_shape.push_back(shape.at(axis));
    return generate(result_shape, [&](const Position& position) {
      Position source(position.size());
      for (std::size_t axis = 0; axis < source.size(); ++axis) source[permutation[axis]] = position[axis];
      return get_value(source);
    });
  }

  OnnxTensor gather(Index axis, const std::vector<Index>& indices) const {
    std::vector<Index> result_shape = shape;
    result_shape.at(axis) = std::ssize(indices);
    return generate(result_shape, [&](Position position) {
      position[axis] = indices[position[axis]];
      return get_value(position);
    });
  }

  OnnxTensor multiply_matrices(const OnnxTensor& other) const {
    std::vector<Index> result_shape = shape;
    result_shape.back() = other.shape.back();
    return generate(result_shape, [&](Position left) {
      Position right = left;
      float sum = 0;
      for (Index k = 0; k < shape.back(); ++k) {
        left.back() = right[right.size() - 2] = k;
        sum += get_value(left) * other.get_value(right);
      }
      return sum;
    });
  }

  // Both act on the last axis.
  OnnxTensor apply_softmax() const {
    OnnxTensor result = *this;
    for (const auto row : std::views::chunk(result.values, shape.back())) {
      float sum = 0;
      for (float& value : row) sum += value = std::exp(value);
      for (float& value : row) value /= sum;
    }
    return result;
  }
  OnnxTensor normalize(float epsilon) const {
    OnnxTensor result = *this;
    const auto count = static_cast<float>(shape.back());
    for (const auto row : std::views::chunk(result.values, shape.back())) {
      const float mean = std::accumulate(row.begin(), row.end(), 0.0F) / count;
      for (float& value : row) value -= mean;
      const float variance = std::inner_product(row.begin(), row.end(), row.begin(), 0.0F) / count;
      for (float& value : row) value /= std::sqrt(variance + epsilon);
    }
    return result;
  }
};

}  // namespace nnunet
