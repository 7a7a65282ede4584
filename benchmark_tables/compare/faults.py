"""Injects SIGKILL and ENOSPC into commands, checks the files that they leave, and resumes them."""

import gzip
import json
import random
import re
import shutil
import subprocess
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from compare.common import Report, create_workspace, make_environment, run_command

KILL_COUNT = 55
WRITE_SYSCALLS = "write,writev,pwrite64,fallocate,fsync"
# Files that are never compared, because they contain times or are appended to.
LOG_FILE_PATTERN = re.compile(r"training_log_|metrics\.jsonl|tfevents|progress\.png|prediction\.json")
# Files compared only after resuming: a running job rewrites them, or they list only the finished cases.
INTERMEDIATE_FILES = ("checkpoint_latest.pth", "checkpoint_best.pth", "volumes.csv")


def read_comparable_content(file: Path) -> object:
    """Returns the content of `file` without timestamps. Raises an exception if it is corrupt."""
    if file.suffix in (".pth", ".npz"):
        with zipfile.ZipFile(file) as archive:
            assert archive.testzip() is None
            return {
                entry.filename: entry.CRC for entry in archive.filelist if not entry.filename.endswith(".pkl")
            }
    data = file.read_bytes()
    return (
        json.loads(data)
        if file.suffix == ".json"
        else gzip.decompress(data)
        if file.suffix == ".gz"
        else data
    )


@dataclass
class Job:
    arguments: tuple[object, ...]
    env_overrides: dict[str, str]
    output: Path
    resume_flags: tuple[object, ...] = ()
    expected: dict[Path, object] = field(default_factory=dict)

    def read_outputs(self) -> dict[Path, object]:
        return {
            file: read_comparable_content(file)
            for file in self.output.rglob("*")
            if file.is_file() and "/." not in str(file) and not LOG_FILE_PATTERN.search(file.name)
        }

    def start(self, *wrapper: object) -> subprocess.Popen[str]:
        shutil.rmtree(self.output, ignore_errors=True)
        arguments = [str(word) for word in (*wrapper, *self.arguments)]
        return subprocess.Popen(
            arguments,
            env=make_environment(**self.env_overrides),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    def check_and_resume(self) -> None:
        for file, actual in self.read_outputs().items():
            assert file.name in INTERMEDIATE_FILES or actual == self.expected.get(file), f"{file} is corrupt"
        run_command(*self.arguments, *self.resume_flags, **self.env_overrides)
        actual = self.read_outputs()
        differing_files = [
            file for file in actual | self.expected if actual.get(file) != self.expected.get(file)
        ]
        assert not differing_files, f"files differ after resuming: {differing_files}"

    def inject_kills(self) -> int:
        shutil.rmtree(self.output, ignore_errors=True)
        seconds = run_command(*self.arguments, **self.env_overrides).seconds
        self.expected, kill_count = self.read_outputs(), 0
        while kill_count < KILL_COUNT:
            with self.start() as process:
                try:
                    process.wait(random.uniform(0, seconds))
                except subprocess.TimeoutExpired:
                    process.kill()
            kill_count += process.returncode < 0
            self.check_and_resume()
        return kill_count

    def inject_write_errors(self, trace_file: Path) -> tuple[int, int]:
        """Fails each write syscall in turn. Returns the numbers of injected and of reported errors."""
        strace = ("strace", "-f", "--seccomp-bpf", "-o", trace_file, "-e", f"trace={WRITE_SYSCALLS}")
        self.start(*strace).communicate()
        syscall_counts, reported_error_count = (
            Counter(re.findall(r"^\d+ +(\w+)\(", trace_file.read_text(), re.M)),
            0,
        )
        for syscall, call_count in syscall_counts.items():
            for call_number in range(1, call_count + 1):
                process = self.start(*strace, "-e", f"inject={syscall}:error=ENOSPC:when={call_number}")
                message = process.communicate()[1]
                if process.returncode == 0:
                    assert self.read_outputs() == self.expected, (
                        f"ENOSPC in {syscall} call {call_number} changed the outputs, with exit status 0"
                    )
                else:
                    assert process.returncode == 1 and re.search("No space left|disk full", message), message
                    reported_error_count += 1
                self.check_and_resume()
        return syscall_counts.total(), reported_error_count


def create_jobs(directory: Path) -> dict[str, Job]:
    workspace, output = create_workspace(directory), directory / "output"
    raw_directory, planner, archive = (
        Path(workspace["nnUNet_raw"]) / "Dataset001_P",
        directory / "narrow.yaml",
        directory / "model.zip",
    )
    planner.write_text("base_features: 2\n3d: {max_features: 4}\n")
    preprocess_command = (
        "nnunet_plan_and_preprocess",
        "-d",
        1,
        "-c",
        "3d_fullres",
        "-pl",
        planner,
        "--threads",
        1,
    )
    train_command = (
        "nnunet_train",
        1,
        "3d_fullres",
        0,
        "--npz",
        "-device",
        "cpu",
        "--threads",
        1,
        "--seed",
        0,
        "--set",
    )
    recipe = ("epochs=1", "iterations=2", "val_iterations=1", "checkpoint_minutes=0")
    run_command("nnunet_make_phantoms", raw_directory, "--cases", 5, "--test_cases", 3, "--shape", 16, 16, 16)
    run_command(*preprocess_command, **workspace)
    run_command(*train_command, *recipe, **workspace)
    run_command("nnunet_export_model_to_zip", "-d", 1, "-f", 0, "-o", archive, **workspace)
    predict_command = (
        "nnunet_predict",
        "-d",
        1,
        "-c",
        "3d_fullres",
        "-i",
        raw_directory / "imagesTs",
        "-o",
        output,
        "--threads",
        1,
    )
    install_command = ("nnunet_install_pretrained_model_from_zip", archive)
    output_workspace = workspace | {"nnUNet_results": str(output)}
    return {
        "Preprocess": Job(preprocess_command, workspace | {"nnUNet_preprocessed": str(output)}, output),
        "Train": Job((*train_command, *recipe), output_workspace, output, ("--c",)),
        "Predict": Job(
            (*predict_command, "-device", "cpu", "--save_probabilities", "--volumes"),
            workspace,
            output,
            ("--c",),
        ),
        "Install": Job(install_command, output_workspace, output),
    }


def run_fault_injection() -> None:
    report = Report(
        "faults",
        "Kills and failed writes",
        "Small jobs on one thread get SIGKILL at random moments, and strace fails each of their writes in\n"
        "turn with ENOSPC. After each fault every output must be whole, and the resumed job must end with\n"
        "the files of an undisturbed one. A failed write must end the job with that cause, unless it was\n"
        "to a log. Anything else is an error, and leaves no table.",
    )
    report.add_table(
        "Faults survived", ["Job", "Kills", "Failed writes", "Of those, reported as a full disk"]
    )
    with TemporaryDirectory() as temp_directory:
        for name, job in create_jobs(Path(temp_directory)).items():
            report.add_row(name, job.inject_kills(), *job.inject_write_errors(Path(temp_directory) / "trace"))
    report.save()
