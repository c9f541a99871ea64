"""Format benchmark results as Markdown, for the terminal and the documentation."""

from statistics import geometric_mean

from nbrf_jax.evaluation.results import ResultRow, describe_hardware
from nbrf_jax.text_tables import format_table

_LOOP_IMPLEMENTATIONS = ("scan", "jitted loop", "eager loop")
# The key, format and omitted default of each setting in the label of a network workload.
_WORKLOAD_SETTINGS = (
    ("batch", "batch {}", 100),
    ("shape", "{}", "28x28x1"),
    ("classes", "{} classes", 10),
    ("hidden", "{} hidden", 500),
    ("precision", "{}", "default"),
    ("backbone", "{}", "lenet"),
    ("seeds", "each of {} seeds", 1),
)


def format_workload(row: ResultRow) -> str:
    """Return a label for the workload of a result `row`, omitting the paper's default sizes."""
    if "files" in row:
        return "{config} ({backbone}, {side} pixels, {precision}), {files}".format(**row)
    if "variant" not in row:
        return "{classes} classes, {hidden} hidden, batch {batch}".format(**row)
    values = row | {"shape": "x".join(map(str, row["shape"]))}
    settings = [
        template.format(values[key])
        for key, template, default in _WORKLOAD_SETTINGS
        if values.get(key, default) != default
    ]
    return ", ".join([row["variant"], *settings])


def format_benchmark_report(result: ResultRow) -> str:
    """Return the tables and summary of a `result`, the object that `bench --json` prints."""
    machine = result["machine"]
    versions = ", ".join(f"{name} {machine[name]}" for name in ("jax", "torch") if name in machine)
    caption = (
        f"On {describe_hardware(result)} ({versions}). Median ms, ± half the interquartile range."
    )
    formatters = {"heads": _format_heads, "photos": _format_photos}
    format_sections = formatters.get(result["bench"], _format_network)
    return "\n\n".join([caption, *format_sections(result["rows"])])


def _format_timing(timing: ResultRow) -> str:
    digits = 3 if timing["ms"] < 1 else 2 if timing["ms"] < 10 else 1
    return f"{timing['ms']:.{digits}f} ± {(timing['ms_q3'] - timing['ms_q1']) / 2:.{digits}f}"


def _format_heads(rows: list[ResultRow]) -> list[str]:
    names = list(rows[0]["timings"])
    jitted_names = [x for x in names if rows[0]["timings"][x]["compile_seconds"] is not None]
    step_table, compile_table, faster_loops = [], [], []
    for row in rows:
        label, timings = format_workload(row), row["timings"]
        ratios = {x: timings[x]["ms"] / timings["vmapped"]["ms"] for x in _LOOP_IMPLEMENTATIONS}
        step_times = map(_format_timing, timings.values())
        step_table.append([label, *step_times, f"{ratios['jitted loop']:.2f}"])
        compile_times = (f"{timings[name]['compile_seconds']:.2f}" for name in jitted_names)
        compile_table.append([label, *compile_times])
        fastest = min(ratios, key=ratios.__getitem__)
        if (ratio := ratios[fastest]) < 1:
            faster_loops.append(f"- {label}: the {fastest} takes {1 - ratio:.1%} less time.")
    summary = "A loop is faster at:\n\n" + "\n".join(faster_loops)
    return [
        format_table(["forward and backward", *names, "jitted loop / vmapped"], step_table),
        format_table(["compilation, s", *jitted_names], compile_table),
        summary if faster_loops else "No loop is faster at these sizes.",
    ]


def _format_photos(rows: list[ResultRow]) -> list[str]:
    table = []
    for row in rows:
        peer_timings = dict(row["timings"])
        timing = peer_timings.pop("nbrf_jax")
        cells = [format_workload(row), _format_timing(timing), f"{1e3 / timing['ms']:.1f}"]
        if peer_timings:
            name, fastest = min(peer_timings.items(), key=lambda item: item[1]["ms"])
            cells += [name, _format_timing(fastest), f"{fastest['ms'] / timing['ms']:.2f}"]
        table.append(cells)
    header = ["per image", "nbrf_jax", "images/s", "fastest peer", "peer time", "speed-up"]
    return [format_table(header[: len(table[0])], table)]


def _find_fastest_timing(row: ResultRow, prefix: str) -> ResultRow:
    """Return the fastest timing whose name starts with `prefix`, or {} if there is none."""
    timings = (timing for name, timing in row["timings"].items() if name.startswith(prefix))
    return min(timings, key=lambda timing: timing["ms"], default={})


def _format_network(rows: list[ResultRow]) -> list[str]:
    speedups: dict[str, list[float]] = {
        baseline: []
        for baseline in ("pytorch", "textbook")
        if all(_find_fastest_timing(row, baseline) for row in rows)
    }
    table = []
    for row in rows:
        timing, utilization = row["timings"]["nbrf_jax"], row["share_of_matrix_rate"]
        cells = [format_workload(row), _format_timing(timing), f"{timing['compile_seconds']:.1f}"]
        cells.append("" if utilization is None else f"{utilization:.0%}")
        for baseline, values in speedups.items():
            fastest = _find_fastest_timing(row, baseline)
            values.append(fastest["ms"] / timing["ms"])
            cells += [_format_timing(fastest), f"{values[-1]:.2f}"]
        table.append(cells)
    header = ["", "nbrf_jax", "compilation, s", "FLOP utilisation"]
    header += [title for baseline in speedups for title in (baseline, "speed-up")]
    summary = [f"Peak matrix multiplication rate: {rows[0]['matrix_gflops']:,.0f} GFLOP/s."]
    summary += [
        f"Speed-up over {baseline}: geometric mean {geometric_mean(values):.2f}, "
        f"minimum {min(values):.2f}."
        for baseline, values in speedups.items()
    ]
    return [format_table(header, table), "\n".join(summary)]
