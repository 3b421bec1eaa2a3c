"""Draws the README's chart from the results of `transfers.py --json`.

python benchmarks/chart.py RESULTS.json docs/speed.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {"pool": "Same host, pool memory", "plain": "Same host, any memory", "tcp": "Loopback TCP"}
SHAPES = {"512b": "16,384 x 512 B", "serving": "100,000 x 4 KiB", "bulk": "1 x 256 MiB"}
BARS = {
    "tensorweir": ("Tensorweir", "#0b6fb8"),
    "nixl-tuned": ("NIXL, tuned", "#8a8a8a"),
    "nixl": ("NIXL", "#c8c8c8"),
}


def main() -> None:
    results, picture = sys.argv[1:]
    cells = json.loads(Path(results).read_text())["transfers"]
    reads = {(it["setting"], it["shape"]): it for it in cells if it["direction"] == "read"}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(PANELS), sharey=True, figsize=(9, 2.6), layout="constrained"
    )
    for panel, (setting, title) in zip(panels, PANELS.items(), strict=True):
        for place, (contender, (label, colour)) in enumerate(BARS.items()):
            speeds = [reads[setting, shape]["medians"][contender] for shape in SHAPES]
            rows = [row + 0.28 * (place - 1) for row in range(len(SHAPES))]
            bars = panel.barh(rows, speeds, 0.26, label=label, color=colour)
            panel.bar_label(bars, fmt="%.2g", padding=2)
        panel.set(title=title, xlabel="GB/s read")
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(SHAPES)), SHAPES.values())
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(picture, metadata={"Date": None} if picture.endswith(".svg") else None)


if __name__ == "__main__":
    main()
