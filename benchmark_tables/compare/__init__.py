"""Side-by-side checks and timings against nnunetv2 and OpenVINO."""
