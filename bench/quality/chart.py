"""Draws docs/quality.svg from results.json, which against_llama_cpp.py writes."""

import json
from pathlib import Path
from statistics import geometric_mean

from pyquant.plotting import figure

HERE = Path(__file__).parent
STYLES = {
    "llama-quantize": ("llama-quantize --imatrix", "#777777", "s"),
    "--size": ("pyquant --size", "#e08a1e", "o"),
    "--size --calibrate": ("pyquant --size --calibrate", "#1f6fb5", "o"),
}


def point(found):
    return found["bytes"] / 1e6, geometric_mean(kl for text, kl in found.items() if text != "bytes")


def main():
    results = json.loads((HERE / "results.json").read_text("utf-8"))
    with figure(HERE.parents[1] / "docs" / "quality.svg", 6.4, 4) as drawing:
        for axes, (model, mixes) in zip(
            drawing.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
        ):
            for way, (label, colour, marker) in STYLES.items():
                points = sorted(point(ways[way]) for ways in mixes.values() if way in ways)
                axes.plot(*zip(*points, strict=True), label=label, color=colour, marker=marker)
            for mix, ways in mixes.items():
                place = point(ways["llama-quantize"])
                axes.annotate(mix.upper(), place, (5, 0), textcoords="offset points", fontsize=8)
            axes.set(title=model, xlabel="file size, MB", yscale="log")
            axes.margins(0.35, 0.12)
            axes.grid(alpha=0.3)
        drawing.axes[0].set_ylabel("KL divergence (lower is better)")
        drawing.legend(
            *drawing.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
        )


if __name__ == "__main__":
    main()
