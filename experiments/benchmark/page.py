"""The benchmark's results as a table and a chart."""

from pathlib import Path

PEERS = {"xlearn": "xLearn", "modern": "modern-fm", "torch": "PyTorch", "myfm": "myFM"}
PEERS |= {
    "lightfm": "LightFM",
    "lightgbm": "LightGBM",
    "sklearn": "scikit-learn",
    "torch_deepfm": "torchfm",
}
OURS = {"ours:epoch": "our click log", "ours:stream": "1 M in memory"}
OURS |= {"ours:import_allowance": "1.5 × import + 2 s", "ours:on_host": "our CPU kernels"}
HEAD = (
    "| Case | fmjax | First call | Against | Its time | Ratio | Peak GB | Quality |\n"
    + "|---" * 8
    + "|"
)


def duration(seconds: float) -> str:
    unit, size = next((u for u in [("s", 1), ("ms", 1e-3)] if seconds >= u[1]), ("µs", 1e-6))
    return f"{seconds / size:.3g} {unit}"


def peer_name(job: str) -> str:
    return OURS.get(job) or PEERS.get(job) or PEERS.get(job.split("_")[0], job.split("_")[0])


def row(found: dict) -> str:
    """Where a cell has two figures, ours is the first."""
    ours, peer, job = found["ours"], found.get("peer", {}), found["peer_job"] or ""

    def both(key: str, style: str) -> str:
        return " / ".join(format(side[key], style) for side in (ours, peer) if side.get(key))

    figures = [key for key in ours if key not in ("seconds", "cold", "peak_gb")]
    against = (
        [peer_name(job), duration(peer["seconds"]), f"{peer['seconds'] / ours['seconds']:.1f}×"]
        if peer
        else [""] * 3
    )
    cells = [
        f"{found['group']}: {found['name']}",
        duration(ours["seconds"]),
        duration(ours["cold"]) if "cold" in ours else "",
        *against,
        both("peak_gb", ".2f") if ours.get("peak_gb") else "",
        ", ".join(f"{key.replace('_', ' ')} {both(key, '.4g')}" for key in figures),
    ]
    return f"| {' | '.join(cells)} |"


def write_page(found: list[dict], stem: Path) -> None:
    """The table as `stem.md`, and the chart as `stem.png`."""
    from matplotlib.figure import Figure

    stem.with_suffix(".md").write_text("\n".join([HEAD, *map(row, found), ""]))
    ratios = {
        f"{f['group']}: {f['name']}": f["peer"]["seconds"] / f["ours"]["seconds"]
        for f in found
        if "peer" in f and f["peer_job"] not in OURS
    }
    figure = Figure((8, 1 + 0.19 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fb2" if ratio >= 2 else "#d9661f" for ratio in ratios.values()]
    axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(ratios), -1))
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["½", 1, 2, 4, 8, 16])
    axes.grid(axis="x")
    figure.savefig(stem.with_suffix(".png"), dpi=80)
