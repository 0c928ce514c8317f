"""Time jaxgd beside its peers, print the tables, and draw the chart.

python benchmarks/speed.py [fits] [starts] [single] [learning] [--chart docs/speed.png]
"""

import argparse
import collections
import importlib
import re
import sys
import warnings

import numpy as np
from harness import duration, geometric_mean, machine, print_table
from matplotlib.figure import Figure

PARTS = ["fits", "starts", "single", "learning"]
TARGETS = {
    "fit_many": 4,
    "batch": 3,
    "multistart": 3,
    "jit(vmap(minimize))": 5,
    "one solve": 2,
    "repeated eager call": 1,
    "first call": 1,
    "slow problems in a batch": 1 / 1.3,
    "train against a Python loop": 2,
    "train against lax.scan": 1 / 1.1,
    "gradient through solves": 1,
}


def describe(timing):
    right = "" if timing.right >= 0.995 else f", {timing.right:.0%} right"
    return f"{duration(timing.warm)} ({timing.cold:.1f} s cold, {timing.cores:.1f} cores{right})"


def cells(c):
    floor = "" if np.isnan(c.floor) else f"{c.ours.warm / c.floor:.1f}×"
    return [c.problem, describe(c.ours), c.peer.name, describe(c.peer), f"{c.ratio:.2f}×", floor]


def summary(work, comparisons):
    ratios = [c.ratio for c in comparisons if np.isfinite(c.ratio)]
    floors = [c.ours.warm / c.floor for c in comparisons if not np.isnan(c.floor)]
    floor = f"{geometric_mean(floors):.1f}×" if floors else ""
    is_met = geometric_mean(ratios) >= TARGETS[work] and min(ratios) >= min(TARGETS[work], 1)
    return [
        work,
        f"{TARGETS[work]:.2g}×",
        f"{geometric_mean(ratios):.2f}×",
        f"{min(ratios):.2f}×",
        floor,
        "yes" if is_met else "no",
    ]


def draw(results, path):
    shown = [work for work in list(TARGETS)[:7] if work in results]
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    ax = figure.subplots()
    for i, work in enumerate(shown):
        ratios = [c.ratio for c in results[work] if np.isfinite(c.ratio)]
        mean = geometric_mean(ratios)
        ax.plot(ratios, [i] * len(ratios), "o", color="#56B4E9", markersize=4, label="one problem")
        ax.plot(mean, i, "D", color="#0072B2", markersize=7, label="geometric mean")
        ax.annotate(f"{mean:.1f}×", (mean, i), (0, 6), textcoords="offset points", ha="center")
    ax.axvline(1, color="grey", linewidth=1)
    ax.set(
        xscale="log",
        xlabel="speed over the best peer, at equal accuracy",
        ylim=(len(shown) - 0.5, -0.8),
    )
    ax.set_yticks(range(len(shown)), shown)
    ax.set_xticks([0.3, 1, 3, 10, 30], ["0.3×", "1×", "3×", "10×", "30×"])
    ax.set_title(machine(), fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(handles=ax.lines[:2], frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--chart", help="where to write the chart")
    parser.add_argument("--match", default="", help="a pattern for the problems to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # peers' deprecations, and runs that are scored as wrong
    results = collections.defaultdict(list)
    for part in options.parts or PARTS:
        for work, comparison in importlib.import_module(part).rows(
            re.compile(options.match).search
        ):
            results[work].append(comparison)
            print(work, *cells(comparison), sep=" | ", file=sys.stderr)
    print(f"{machine()}\n")
    header = ["Work", "Target", "Geometric mean", "Worst problem", "Time over the floor", "Met"]
    print_table(header, [summary(*item) for item in results.items()])
    for work, comparisons in results.items():
        print(f"### {work}\n")
        header = ["Problem", "jaxgd", "Best peer, tolerance", "Its time", "Ratio", "Over the floor"]
        print_table(header, map(cells, comparisons))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
