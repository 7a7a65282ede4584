"""Benchmarks the network without data loading: forward passes, training steps and single layers."""

from compare.common import DATA_DIRECTORY, CommandResult, Report, format_speedup, get_simd_flags, run_command

NetworkArguments = tuple[object, ...]


def make_network_arguments(
    directory: str, configuration: str = "3d_fullres", plans: str = "nnUNetPlans"
) -> NetworkArguments:
    return (DATA_DIRECTORY / "planner" / directory, "-c", configuration, "-p", plans)


TUNED_NETWORKS = {
    "Hippocampus": make_network_arguments("msd04_hippocampus"),
    "Heart": make_network_arguments("msd02_heart"),
    "Liver": make_network_arguments("msd03_liver"),
    "Prostate": make_network_arguments("msd05_prostate"),
    "Heart 2d": make_network_arguments("msd02_heart", "2d"),
    "Prostate ResEnc M": make_network_arguments("msd05_prostate", plans="nnUNetResEncUNetMPlans"),
}
HELD_OUT_NETWORKS = {
    "KiTS23 3d_lowres": make_network_arguments("kits23", "3d_lowres"),
    "TotalSegmentator 2d": make_network_arguments("totalsegmentator", "2d"),
    "Hippocampus 2d ResEnc M": make_network_arguments("msd04_hippocampus", "2d", "nnUNetResEncUNetMPlans"),
}
BF16_NETWORKS = ("Hippocampus", "Heart", "Liver")
AVX2_NETWORKS = ("Hippocampus", "Heart", "Heart 2d")


def run_baseline(*arguments: object, **env_overrides: object) -> CommandResult:
    return run_command("python", "-m", "compare.network_baseline", *arguments, **env_overrides)


def benchmark_forward() -> None:
    report = Report(
        "forward",
        "Forward pass",
        "Seconds per patch with random weights: the fastest call after a warm-up. OpenVINO runs with its\n"
        "latency hint and, where a patch takes under 0.5 s, also with batches of 4 and with its\n"
        "throughput hint; its best counts. The last three networks were not used for tuning.",
    )
    duration_flags = ("--seconds", 1.5)

    def measure_cpp_seconds(network: NetworkArguments, *options: str) -> float:
        """Called again for each baseline, since a shared machine's speed drifts within minutes."""
        return run_command("bench_network", *network, *duration_flags, *options).parse_last_number()

    report.add_table("fp32", ["Network", "Ours", "OpenVINO", "Ratio"])
    for name, network in (TUNED_NETWORKS | HELD_OUT_NETWORKS).items():
        cpp_seconds, openvino_seconds = (
            measure_cpp_seconds(network),
            run_baseline("openvino", *network, *duration_flags).parse_last_number(),
        )
        report.add_row(name, cpp_seconds, openvino_seconds, format_speedup(openvino_seconds, cpp_seconds))

    if "avx512_bf16" in get_simd_flags():
        report.add_table(
            "Against bf16 and PyTorch",
            ["Network", "Ours fp32", "OpenVINO bf16", "Ratio", "nnU-Net fp32", "Ratio"],
        )
        for name in BF16_NETWORKS:
            bf16_seconds = run_baseline(
                "openvino", *TUNED_NETWORKS[name], *duration_flags, "--precision", "bf16"
            ).parse_last_number()
            cpp_seconds = measure_cpp_seconds(TUNED_NETWORKS[name])
            pytorch_seconds = run_baseline(
                "forward", *TUNED_NETWORKS[name], *duration_flags
            ).parse_last_number()
            report.add_row(
                name,
                cpp_seconds,
                bf16_seconds,
                format_speedup(bf16_seconds, cpp_seconds),
                pytorch_seconds,
                format_speedup(pytorch_seconds, cpp_seconds),
            )

    if "avx512f" in get_simd_flags():
        report.add_table("fp32, both held to AVX2", ["Network", "Ours", "OpenVINO", "Ratio"])
        for name in AVX2_NETWORKS:
            cpp_seconds = measure_cpp_seconds(TUNED_NETWORKS[name], "--avx2")
            openvino_seconds = run_baseline(
                "openvino", *TUNED_NETWORKS[name], *duration_flags, ONEDNN_MAX_CPU_ISA="AVX2"
            ).parse_last_number()
            report.add_row(name, cpp_seconds, openvino_seconds, format_speedup(openvino_seconds, cpp_seconds))
    report.save()


def benchmark_training() -> None:
    report = Report(
        "training",
        "Training step",
        "Seconds for the planned batch, with the deep-supervision loss and the optimiser, on random\n"
        "data. Each side takes one untimed step, and then the fastest of the steps that start\n"
        "within 10 s counts. Memory is the process's peak.",
    )
    duration_flags = ("--seconds", 10)
    report.add_table("fp32", ["Network", "Ours", "nnU-Net", "Ratio", "Our GB", "nnU-Net GB"])
    for name, network in TUNED_NETWORKS.items():
        cpp_result, baseline_result = (
            run_command("bench_network", *network, *duration_flags, "--train"),
            run_baseline("step", *network, *duration_flags),
        )
        report.add_row(
            name,
            cpp_result.parse_last_number(),
            baseline_result.parse_last_number(),
            format_speedup(baseline_result.parse_last_number(), cpp_result.parse_last_number()),
            cpp_result.peak_gigabytes,
            baseline_result.peak_gigabytes,
        )

    if "avx512_bf16" in get_simd_flags():
        report.add_table("Against bf16 autocast", ["Network", "Ours fp32", "nnU-Net bf16", "Ratio"])
        for name in BF16_NETWORKS:  # C++ is measured again, as in benchmark_forward()
            cpp_seconds = run_command(
                "bench_network", *TUNED_NETWORKS[name], *duration_flags, "--train"
            ).parse_last_number()
            bf16_seconds = run_baseline(
                "step", *TUNED_NETWORKS[name], *duration_flags, "--precision", "bf16"
            ).parse_last_number()
            report.add_row(name, cpp_seconds, bf16_seconds, format_speedup(bf16_seconds, cpp_seconds))
    report.save()


def benchmark_layers() -> None:
    report = Report(
        "layers", "Time per layer", "From `bench_layers`. Each layer's fastest of several passes counts."
    )
    report.add_text(
        "\n## Heart, one patch\n\n"
        + run_command("bench_layers", *TUNED_NETWORKS["Heart"], "--repeats", 2).output
    )
    report.add_text(
        "## Hippocampus, a training batch\n\n"
        + run_command("bench_layers", *TUNED_NETWORKS["Hippocampus"], "--train").output.rstrip()
    )
    report.save()
