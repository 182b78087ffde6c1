"""Made-up results for the tests of the file, the tables and the charts."""

from benchmarks.results import Row


def step_rows(provider, workload="llama-1b", gpu="GPU", status="ok", **metrics):
    return [
        Row("step", provider, "train", metric, "4x2048", workload, gpu, value, status, torch="2.11.0")
        for metric, value in metrics.items()
    ]


def kernel_rows(provider, milliseconds, kernel="rms_norm", status="ok"):
    return [
        Row(kernel, provider, mode, metric, "8x8", "bf16", "GPU", value, status)
        for mode in ("forward", "backward", "both")
        for metric, value in (("time_ms", milliseconds), ("peak_gib", milliseconds and 0.5))
    ]


def table_cells(text, first):
    """The cells of each table line that starts with `first`."""
    lines = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines())
    return [cells[1:] for cells in lines if cells[0] == first]
