"""A benchmark's result as one line of text."""

from vldac_lib.benchmarks.timing import Result


def describe_result(result: Result, peak_gflops_per_second: float | None) -> str:
    """
    Args:
        peak_gflops_per_second: The CPU's peak rate, or None on a GPU, where not all FLOPs are counted.
    """
    if "real_ms" in result:
        return f"{result['real_ms']:.1f} ms a real step, {result['imagined_ms']:.1f} ms an imagined one"
    if "vldac" not in result:
        return f"{result['seconds']:.1f} s"

    timing = result["vldac"]
    parts = [f"{timing['steps_per_second']:.3g} steps/s"]
    for baseline in ("plain", "trl"):
        if baseline in result:
            speedup = result[f"speedup_over_{baseline}"]
            parts.append(f"{speedup:.1f} x {baseline}")
    if peak_gflops_per_second:
        utilization = timing["gflops_per_second"] / peak_gflops_per_second
        parts.append(f"{utilization:.0%} of the matrix rate")
        if "plain" in result:  # the speedup if the same FLOPs ran at the peak rate
            parts.append(f"limit {result['speedup_over_plain'] / utilization:.0f} x")
    phase_parts = [f"{phase} {share:.0%}" for phase, share in timing["shares"].items()]
    return f"{', '.join(parts)}; {', '.join(phase_parts)}"
