"""Runs nnUNetv2_predict_from_modelfolder on a GPU host, with stubs for missing packages."""

import compare.package_stubs  # noqa: F401

if __name__ == "__main__":
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder

    predict_entry_point_modelfolder()
