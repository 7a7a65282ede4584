# Much stronger augmentation.
augmentation:
  margin_scale: 0.7
  rotation: {chance: 0.4, per_axis: 0.5}
  scaling: {range: [0.7, 1.43], axes_apart: true}
  axis_swap_chance: 0.5
  blur_axes_apart: false
  order: [median|blur, noise, offset, contrast|unclipped_contrast, low_resolution, inverted_gamma, inverted_gamma,
          rectangles, gradient, local_gamma, sharpening]
  effects:
    blur: {range: [0.3, 1.5]}
    contrast: {chance: 0.2, per_channel: 0.5, range: [0.5, 2]}
    low_resolution: {chance: 0.15, range: [0.25, 1]}
  cascade: {morphology_per_label: 1}
