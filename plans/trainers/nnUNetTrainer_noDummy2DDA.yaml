augmentation: {in_plane_if_anisotropic: false}
