"""Compares the C++ image readers with Python's on each sample, and checks a DICOM SEG with highdicom."""

import json
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import highdicom
import nibabel
import nrrd
import numpy as np
import SimpleITK as sitk
import tifffile
from PIL import Image

from compare.common import DATA_DIRECTORY, Report, create_workspace, run_command

TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
NON_IMAGE_EXTENSIONS = (".tsv", ".raw", ".img", ".img.gz")


def read_with_itk(path: Path) -> tuple[Any, Any]:
    image = sitk.ReadImage(
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    )
    dimension_count, affine = image.GetDimension(), np.eye(4)
    affine[:dimension_count, :dimension_count] = (
        np.reshape(image.GetDirection(), (dimension_count, dimension_count)) * image.GetSpacing()
    )
    affine[:dimension_count, 3] = image.GetOrigin()
    return sitk.GetArrayFromImage(image), affine


def read_with_nibabel(path: Path) -> tuple[Any, Any]:
    image: Any = nibabel.load(path)
    has_transform = image.header["qform_code"] > 0 or image.header["sform_code"] > 0
    return image.get_fdata().T, TO_LPS @ image.affine if has_transform else None


def read_with_pynrrd(path: Path) -> tuple[Any, Any]:
    values, header = nrrd.read(str(path), index_order="C")
    if "space directions" not in header:
        return values, None
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = header["space directions"][:3].T, header.get("space origin", 0)
    return values, TO_LPS @ affine if header["space"].startswith("right-anterior") else affine


def read_with_pillow(path: Path) -> tuple[Any, Any]:
    image: Any = Image.open(path)
    image.load()
    if image.mode == "P":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.moveaxis(np.atleast_3d(image), -1, 0), None


def read_with_tifffile(path: Path) -> tuple[Any, Any]:
    with tifffile.TiffFile(path) as file:
        first_page: Any = file.pages[0]
        values = np.stack([page.asarray() for page in file.pages])
    return np.moveaxis(
        values, -1 if first_page.planarconfig == 1 else 1, 0
    ) if first_page.samplesperpixel > 1 else values, None


REFERENCE_READERS = {
    "dicom": ("SimpleITK", read_with_itk),
    "metaimage": ("SimpleITK", read_with_itk),
    "nifti": ("nibabel", read_with_nibabel),
    "nrrd": ("pynrrd", read_with_pynrrd),
    "png": ("Pillow", read_with_pillow),
    "tiff": ("tifffile", read_with_tifffile),
}


def list_samples(directory: Path) -> list[Path]:
    files = [
        path
        for path in directory.rglob("*")
        if path.is_file() and not path.name.endswith(NON_IMAGE_EXTENSIONS)
    ]
    return sorted({path.parent if path.parent.parent.name == "series" else path for path in files})


def compare_readers(format_name: str, path: Path, scratch_file: Path) -> str:
    try:
        output = run_command("read_image", path, scratch_file, "--reader", "NibabelIO").output
    except RuntimeError as error:
        return "Refused: " + str(error).split(f"error: {path}: ")[1].strip().splitlines()[-1].replace(
            str(path), path.name
        )
    grid, actual = json.loads(output.splitlines()[-1]), np.fromfile(scratch_file, np.float32)
    try:
        values, affine = REFERENCE_READERS[format_name][1](path)
    except Exception as error:
        return f"Read, where the other reader raises {type(error).__name__}"
    expected = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0).ravel()
    if actual.size != expected.size or not np.allclose(actual, expected, rtol=1e-6, atol=1e-6):
        return "Other values"
    actual_affine = np.column_stack(
        [*(np.array(grid["axes"]) * np.array(grid["spacing"])[:, None])[::-1], grid["origin"]]
    )
    return (
        "Equal" if affine is None or np.allclose(actual_affine, affine[:3], atol=1e-3) else "Another geometry"
    )


def check_seg(directory: Path) -> str:
    """Checks the DICOM SEG of a real series. The model is trained on phantoms: accuracy is irrelevant."""
    workspace, series = create_workspace(directory), DATA_DIRECTORY / "formats/dicom/series/CT5N"
    run_command("nnunet_make_phantoms", directory / "phantoms", "--cases", 5)
    run_command(
        "nnunet_run",
        directory / "phantoms",
        "-o",
        directory / "job",
        "--set",
        "epochs=1",
        "iterations=2",
        "seed=0",
        **workspace,
    )
    run_command(
        "nnunet_predict",
        "-m",
        directory / "job/model",
        "-i",
        series,
        "-o",
        directory / "out",
        "--dicom_seg",
        "--trust_spacing",
    )
    mask = sitk.GetArrayFromImage(sitk.ReadImage(directory / "out/CT5N.nii.gz"))
    sources = [highdicom.imread(file) for file in sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series))]
    seg = highdicom.seg.segread(directory / "out/CT5N.dcm")
    actual = seg.get_pixels_by_source_instance(
        [source.SOPInstanceUID for source in sources],
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    assert mask.any() and np.array_equal(actual, mask)
    assert {uids[1] for uids in seg.get_source_image_uids()} == {sources[0].SeriesInstanceUID}
    assert seg.get_segment_description(1).algorithm_type.value == "AUTOMATIC"
    assert np.array_equal(np.unique(seg.get_volume(combine_segments=True).array), np.unique(mask))
    return (
        f"highdicom {highdicom.__version__} reads the SEG of the series CT5N. It refers to it, and its\n"
        f"{np.count_nonzero(mask)} labelled voxels, looked up by source slice, are those of the NIfTI mask."
    )


def main() -> None:
    report = Report(
        "formats",
        "Image formats",
        "The test data's samples. Values must agree within 1e-6, and any transform within 0.001 mm.",
    )
    with TemporaryDirectory() as temp_directory:
        results = {
            (format_name, path.name): compare_readers(format_name, path, Path(temp_directory) / "values")
            for format_name in REFERENCE_READERS
            for path in list_samples(DATA_DIRECTORY / "formats" / format_name)
        }
        report.add_table("Files", ["Format", "Against", "Files", "Equal"])
        equal_counts = Counter(
            format_name for (format_name, _), result in results.items() if result == "Equal"
        )
        for format_name, file_count in Counter(format_name for format_name, _ in results).items():
            report.add_row(
                format_name, REFERENCE_READERS[format_name][0], file_count, equal_counts[format_name]
            )
        report.add_table("The others", ["File", "Result"])
        for (_, name), result in results.items():
            if result != "Equal":
                report.add_row(f"`{name}`", result)
        report.add_text(
            "\nA lone DICOM slice gets its thickness as its depth, where SimpleITK says 1 mm. Pillow\n"
            "reduces 16-bit grey with alpha to 8 bits, and we keep it."
        )
        report.add_text("\n## DICOM SEG\n\n" + check_seg(Path(temp_directory)))
    report.save()
