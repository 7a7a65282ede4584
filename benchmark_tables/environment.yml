# The peers for `./run compare` and `./run gpu-bundle`.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - strace
  - pip
  - pip:
      - nnunetv2
      - nnunet==1.7.1
      - torch==2.15.0  # the reference needs a timm that later ones cannot import
      - openvino
      - surface-distance
      - highdicom
      - onnxruntime
      - pynrrd
