"""The demo: gradient descent on a curve, and one model fitted to 100,000 data sets."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxgd


def curve(x: Any) -> Any:
    return jnp.sin(x) + jnp.sin(10 * x / 3)


def descend(picture: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    cases = {"too small": 0.001, "about right": 0.05, "too large": 0.2}
    for ax, (verdict, rate) in zip(figure.subplots(1, 3, sharey=True), cases.items()):
        r = jaxgd.minimize(curve, -1.3, method=jaxgd.GD(rate), tol=0, max_steps=100, history=True)
        jaxgd.plot.path(r, curve, limits=(-1.3, 0.5), ax=ax).set_title(f"rate {rate}: {verdict}")
        ax.label_outer()
        if verdict == "about right":
            print(f"x-optimum:{r.x:.3f} f-optimum:{r.fun:.3f}")
    figure.suptitle("Gradient descent on sin x + sin(10x/3)")
    figure.savefig(picture, dpi=130)


def spot(p: dict[str, Any], pixel: dict[str, Any]) -> Any:
    distance2 = (pixel["u"] - p["u"]) ** 2 + (pixel["v"] - p["v"]) ** 2
    return p["height"] * jnp.exp(-0.5 * distance2 / p["width"] ** 2) + p["floor"]


def fit_spots(picture: Path, count: int = 100_000) -> None:
    rng, noise = np.random.default_rng(0), 0.2
    pixel = dict(zip("uv", np.mgrid[-3.5:4, -3.5:4]))
    ranges = {"height": (4, 8), "u": (-1, 1), "v": (-1, 1), "width": (1, 1.6), "floor": (0, 2)}
    truth = {name: rng.uniform(*limits, count) for name, limits in ranges.items()}
    images = jaxgd.batch(lambda p: spot(p, pixel))(truth) + rng.normal(0, noise, (count, 8, 8))
    start = {name: np.mean(limits) for name, limits in ranges.items()}

    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        f = jaxgd.fit_many(spot, pixel, images, start, sigma=noise, absolute_sigma=True)
        seconds.append(time.perf_counter() - began)
    print(f"Fitted a 5-parameter spot to {count:,} noisy 8x8 images in {seconds[1]:.2f} s", end=" ")
    print(f"({seconds[0]:.1f} s the first time, with compiling); {f.success.mean():.2%} converged")

    figure = Figure(figsize=(11, 2.9), layout="constrained")
    z = np.linspace(-4, 4, 61)
    for ax, name in zip(figure.subplots(1, len(ranges), sharey=True), ranges):
        error, stderr = f.params[name] - truth[name], f.stderr[name]
        rms, expected = (np.sqrt(np.nanmean(a**2)) for a in (error, stderr))
        print(f"  {name:<6} rms error {rms:.4f}, rms stderr {expected:.4f}")
        ax.hist(error / stderr, z, density=True, color="#56B4E9", label="fits")
        ax.plot(z, np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi), color="black", label="normal")
        ax.set(title=name, xlabel="(fit − truth) / stderr", ylabel="density")
        ax.spines[["top", "right"]].set_visible(False)
        ax.label_outer()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"Errors of {count:,} fits, in units of their own error bars")
    figure.savefig(picture, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxgd", description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="where to write the pictures (default: the current folder)",
    )
    folder = parser.parse_args().out
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")
    for demo, name in ((descend, "descent.png"), (fit_spots, "fits.png")):
        demo(folder / name)
        print(f"Wrote {folder / name}")


if __name__ == "__main__":
    main()
