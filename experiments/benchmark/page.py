"""The benchmark's results as a table and a chart."""

from pathlib import Path

PEERS = {"xlearn": "xLearn", "modern": "modern-fm", "torch": "PyTorch", "myfm": "myFM"}
PEERS |= {
    "lightfm": "LightFM",
    "lightgbm": "LightGBM",
    "sklearn": "scikit-learn",
}
OURS = {
    "ours:epoch": "our plain FM",
    "ours:fit": "our plain FM",
    "ours:fit_command": "our plain FM",
    "ours:stream": "1 M in memory",
}
OURS |= {"ours:import_allowance": "1.5 × import + 2 s", "ours:on_host": "our CPU kernels"}
HEAD = (
    "| Case | fmjax | First call | Against | Its time | Ratio | Peak GB | Quality |\n"
    + "|---" * 8
    + "|"
)


def duration(seconds: float) -> str:
    unit, size = next((u for u in [("s", 1), ("ms", 1e-3)] if seconds >= u[1]), ("µs", 1e-6))
    return f"{seconds / size:.3g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1 else 1}f}×"


def peer_name(job: str) -> str:
    return OURS.get(job) or PEERS.get(job) or PEERS.get(job.split("_")[0], job.split("_")[0])


def row(found: dict, title: str = "") -> str:
    """Where a cell has two figures, ours is the first."""
    ours, peer, job = found["ours"], found.get("peer", {}), found["peer_job"] or ""

    def both(key: str, style: str) -> str:
        return " / ".join(format(side[key], style) for side in (ours, peer) if side.get(key))

    figures = [key for key in ours if key not in ("seconds", "cold", "peak_gb")]
    against = (
        [peer_name(job), duration(peer["seconds"]), times(peer["seconds"] / ours["seconds"])]
        if peer
        else [""] * 3
    )
    cells = [
        title or f"{found['group']}: {found['name']}",
        duration(ours["seconds"]),
        duration(ours["cold"]) if "cold" in ours else "",
        *against,
        both("peak_gb", ".2f") if ours.get("peak_gb") else "",
        ", ".join(f"{key.replace('_', ' ')} {both(key, '.4g')}" for key in figures),
    ]
    return f"| {' | '.join(cells)} |"


def write_page(found: list[dict], stem: Path, headlines: dict[str, str]) -> None:
    """`stem.md` gets a table of the headline cases and one of the rest, and `stem.png` a chart."""
    by_key = {f"{case['group']}: {case['name']}": case for case in found}
    leading = {title: by_key.pop(key) for key, title in headlines.items() if key in by_key}
    tables = (
        [HEAD, *(row(case, title) for title, case in each.items()), ""]
        for each in (leading, by_key)
    )
    stem.with_suffix(".md").write_text("\n".join(line for table in tables for line in table))
    ratios = {
        f"{title} ({peer_name(case['peer_job'])})": case["peer"]["seconds"]
        / case["ours"]["seconds"]
        for title, case in leading.items()
        if "peer" in case
    }
    if ratios:
        _chart(ratios).savefig(stem.with_suffix(".png"), dpi=100)


def _chart(ratios: dict[str, float]):
    from matplotlib.figure import Figure

    ratios = dict(sorted(ratios.items(), key=lambda pair: -pair[1]))
    figure = Figure((8, 0.8 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fb2" if ratio >= 2 else "#d9661f" for ratio in ratios.values()]
    axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    for place, ratio in enumerate(ratios.values()):
        axes.text(max(ratio, 1) * 1.05, place, f"{ratio:.1f}×", va="center")
    axes.set(xscale="log", xlabel="speed relative to the peer", ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["½", 1, 2, 4, 8, 16, 32])
    axes.set_xticks([], minor=True)
    axes.set_xlim(0.8 * min(0.5, *ratios.values()), 2.2 * max(ratios.values()))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
