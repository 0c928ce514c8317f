"""Pictures of results. Each function takes `ax=`, returns the axes and never calls `show`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
lazy import matplotlib
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

from ._batch import batch
from ._data import as_array, as_arrays
from ._fit_result import FitResult
from ._losses import Loss
from ._methods.lm import LevenbergMarquardt
from ._minimize import as_residuals
from ._multistart import MultistartResult
from ._params import Layout, flat_batch, is_parameter, names
from ._predictors import paths
from ._pytree import split
from ._result import Result
from ._status import Status
from ._sweep import VERDICTS, Sweep
from ._train import TrainResult

__all__ = ["basins", "convergence", "fit", "learning_rates", "maps", "path"]

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442"]
_GREY = "#8C8C8C"


def path(
    r: Result,
    fun: Callable[..., Any],
    args: Any = (),
    *,
    limits: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The search path on the curve of `fun` (one variable) or on its contours (two).

    For the residuals of `least_squares`, that is half the sum of their squares. `limits` is
    `(low, high)` for the variable, or such a pair for each.

    >>> import jaxgd
    >>> f = lambda x: (x - 1) ** 2
    >>> ax = jaxgd.plot.path(jaxgd.minimize(f, 0.0, method=jaxgd.GD(0.2), history=True), f)
    """
    points = flat_batch(_history(r).x, 1)[: int(r.nit) + 1]
    n = points.shape[1]
    if n > 2:
        raise ValueError(f"path draws 1 or 2 variables, not {n}: use plot.convergence")
    if limits is None:
        low, high = points.min(axis=0), points.max(axis=0)
        margin = 0.25 * np.where(high > low, high - low, np.abs(low) + (low == 0))
        limits = np.stack([low - margin, high + margin], axis=1)
    grids = np.meshgrid(*(np.linspace(a, b, 400 // n) for a, b in np.reshape(limits, (n, 2))))
    surface = _evaluate(fun, r, args, np.stack([grid.ravel() for grid in grids], axis=1))
    surface = np.ma.masked_invalid(surface.reshape(grids[0].shape))

    ax, labels = _axes(ax), names(r.x, root="x")
    if n == 1:
        ax.plot(grids[0], surface, color=_GREY)
        points = np.column_stack([points, _evaluate(fun, r, args, points)])
        labels = (*labels, "objective")
    else:
        levels = np.unique(np.quantile(surface.compressed(), np.linspace(0, 1, 16) ** 2))
        ax.contourf(
            *grids, surface, levels, colors=[str(g) for g in np.linspace(0.7, 1, len(levels))]
        )
        ax.contour(*grids, surface, levels, colors=_GREY, linewidths=0.4, linestyles="solid")
        ax.set_ylim(grids[1].min(), grids[1].max())
    ax.set_xlim(grids[0].min(), grids[0].max())
    ax.plot(*points.T, ".-", color=_COLOURS[0], linewidth=0.9, label=f"{len(points) - 1} steps")
    ax.plot(
        *points[0],
        "o",
        color=_COLOURS[0],
        markerfacecolor="white",
        label="start",
        clip_on=False,
        zorder=3,
    )
    ax.plot(*points[-1], "*", color=_COLOURS[1], markersize=12, label="end")
    return _finish(ax, *labels)


def convergence(
    *results: Result | FitResult | TrainResult,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How far each run's objective lay above the lowest seen, by step. For training, the losses.

    >>> import jaxgd
    >>> f = lambda x: (x - 1) ** 2 + x**4
    >>> runs = [jaxgd.minimize(f, 3.0, method=m, history=True) for m in ("gd", "newton")]
    >>> ax = jaxgd.plot.convergence(*runs)
    """
    if not results or (labels is not None and len(labels) != len(results)):
        raise ValueError("convergence needs at least one result, and as many labels as results")
    curves = [
        np.asarray(h.loss if isinstance(r, TrainResult) else h.fun[: int(r.nit) + 1])
        for r in results
        for h in [_history(r)]
    ]
    training = all(isinstance(r, TrainResult) for r in results)
    lowest = 0 if training else _lowest(results, curves)
    ax, handles, texts = _axes(ax), [], []
    if not labels:
        kinds = [getattr(r, "method", "training") for r in results]
        labels = [f"{k} ({i + 1})" if kinds.count(k) > 1 else k for i, k in enumerate(kinds)]
    for i, (r, curve, label) in enumerate(zip(results, curves, labels)):
        lines = [
            (curve if training else np.where(curve > lowest, curve - lowest, np.nan), "-", label)
        ]
        if isinstance(r, TrainResult) and r.history.validation_loss is not None:
            lines.append(
                (
                    r.history.validation_loss,
                    "--",
                    f"{label}, validation" if results[1:] else "validation",
                )
            )
        for values, style, text in lines:
            handles += ax.plot(
                np.arange(len(values)) + training,
                values,
                style,
                color=_COLOURS[i % 8],
                marker="." * (len(values) < 50),
                label=text,
            )
            texts.append(text)
    drawn = np.concatenate([line.get_ydata() for line in handles])
    if np.any(drawn > 0) and not np.any(drawn <= 0):
        ax.set_yscale("log")
        highest_start = np.fmax.reduce([curve[0] - lowest for curve in curves if len(curve)])
        ceiling = 1e3 * highest_start if highest_start > 0 else 1e12 * np.nanmin(drawn)
        if np.nanmax(drawn) > ceiling:  # a run that diverged would flatten the others
            ax.set_ylim(np.nanmin(drawn) / 10, float(ceiling))
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return _finish(
        ax,
        *(("epoch", "loss") if training else ("step", "objective − lowest value")),
        legend=(handles, texts),
    )


def fit(
    f: FitResult, x: Any, y: Any, *, sigma: Any = None, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """The data, the fitted curve with its confidence band, and the residuals in a strip below.

    >>> import jaxgd
    >>> x, y = [0, 1, 2, 3], [0.1, 0.9, 2.2, 2.9]
    >>> ax = jaxgd.plot.fit(jaxgd.fit(lambda p, x: p[0] + p[1] * x, x, y, [0, 0]), x, y)
    """
    tree = as_arrays(x, "x")
    (leaves, join), measured = split(tree), np.asarray(as_array(y, "y")).ravel()
    read = [i for i, path in enumerate(paths(tree)) if path in f.model.reads or not leaves[1:]]
    is_curve = len(read) == 1 and leaves[read[0]].size == measured.size
    if np.ndim(f.status) or not is_curve or measured.dtype.kind == "c":
        raise ValueError("plot.fit draws one fit of real y against one predictor x of its length")
    at, key = np.asarray(leaves[read[0]], float), paths(tree)[read[0]]
    labels = jax.tree_util.keystr(key, simple=True) or _name(x, "x"), _name(y, "y")
    predicted, grid = np.ravel(f.predict(x)), _fine_grid(at)
    dense = join([grid.reshape([-1 if size > 1 else 1 for size in at.shape])] * len(leaves))
    if not _passes_through(f, dense, grid, at.ravel(), predicted):
        grid, dense = at.ravel(), x
    order = np.argsort(grid)
    curve, lower, upper = (np.ravel(a)[order] for a in (f.predict(dense), *f.band(dense, level)))
    bars = (
        None if sigma is None else _error_bars(np.asarray(as_array(sigma, "sigma")), len(measured))
    )

    ax = _axes(ax)
    strip = _strip_below(ax)
    dots: dict[str, Any] = {"fmt": "o", "color": _COLOURS[0], "markersize": 3, "elinewidth": 0.7}
    ax.errorbar(at.ravel(), measured, bars, label="data", **dots)
    ax.plot(grid[order], curve, color=_COLOURS[1], label="fit", zorder=3)
    ax.fill_between(
        grid[order],
        lower,
        upper,
        color=_COLOURS[1],
        alpha=0.25,
        linewidth=0,
        label=f"{100 * level:g}% band",
    )
    ax.tick_params(labelbottom=False)
    strip.axhline(0, color=_COLOURS[1], linewidth=0.9)
    strip.errorbar(at.ravel(), measured - predicted, bars, **dots)
    _finish(strip, labels[0], "residual")
    return _finish(ax, "", labels[1])


def maps(
    f: FitResult, name: str | None = None, *, errors: bool = False, ax: Axes | None = None
) -> Axes:
    """One parameter of `fit_many`, or its error, over the batch: an image for two batch axes.

    `name` is one of `f.names`, by default the first. Failed fits are grey.

    >>> import numpy as np, jaxgd
    >>> cube = np.arange(12.0).reshape(3, 4, 1) * np.arange(5)
    >>> f = jaxgd.fit_many(lambda p, x: p["gain"] * x, range(5), cube, {"gain": 1}, batch_dims=2)
    >>> ax = jaxgd.plot.maps(f, "gain")
    """
    name = f.names[0] if name is None else name
    if name not in f.names or np.ndim(f.status) not in (1, 2):
        raise ValueError(f"maps needs a batch with 1 or 2 axes, and a name from {list(f.names)}")
    column = flat_batch(f.stderr if errors else f.params, np.ndim(f.status))[
        ..., f.names.index(name)
    ]
    values = np.where(f.success, column, np.nan)
    label = f"error of {name}" if errors else name
    ax = _axes(ax)
    if values.ndim == 1:
        ax.plot(values, ".", color=_COLOURS[0], markersize=3)
        return _finish(ax, "data set", label)
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0, 1)
    image = ax.imshow(
        values, cmap=matplotlib.colormaps["viridis"].with_extremes(bad=_GREY), vmin=low, vmax=high
    )
    ax.figure.colorbar(image, ax=ax).set_label(label, parse_math=False)
    return _finish(ax, "column", "row")


def basins(m: MultistartResult, *, ax: Axes | None = None) -> Axes:
    """Each start of a `multistart`, coloured by the minimum that it reached.

    >>> import jax.numpy as jnp, jaxgd
    >>> f = lambda x: jnp.sum((x**2 - 1) ** 2)
    >>> ax = jaxgd.plot.basins(jaxgd.multistart(f, 256, bounds=([-2, -2], 2)))
    """
    if not isinstance(m, MultistartResult):
        raise TypeError(f"m must be the result of multistart, not a {type(m).__name__}")
    starts, minima = flat_batch(m.starts, 1), m.minima
    if starts.shape[1] > 2:
        raise ValueError(f"basins draws 1 or 2 variables, not {starts.shape[1]}")
    ends, labels, ax = flat_batch(minima.x, 1), names(m.x, root="x"), _axes(ax)
    rounding = min(1e-4, np.finfo(ends.dtype).eps ** 0.5) * np.ptp(starts, axis=0)
    shown = np.where(np.abs(ends) < rounding, 0, ends)[:7]
    if starts.shape[1] == 1:
        starts, ends = np.column_stack([starts, m.runs.fun]), np.column_stack([ends, minima.fun])
        labels = (f"start of {labels[0]}", "objective reached")
    size = float(np.clip(20_000 / len(starts), 2, 25))
    colours = [c for c in _COLOURS if c != "#000000"]
    groups = [
        (minima.basin == i, colours[i], ", ".join(f"{entry:.3g}" for entry in end))
        for i, end in enumerate(shown)
    ]
    groups += [(minima.basin >= 7, "#CCCCCC", "higher"), (minima.basin < 0, "#555555", "none")]
    for members, colour, label in groups:
        if members.any():
            ax.scatter(
                starts[members, 0],
                starts[members, 1],
                s=size,
                color=colour,
                linewidths=0,
                label=label,
                rasterized=True,
            )
    ax.scatter(
        ends[:, 0],
        ends[:, 1],
        marker="*",
        s=220,
        color="black",
        edgecolors="white",
        linewidths=1,
        zorder=3,
    )
    _finish(ax, *labels)
    ax.legend(
        title="minima, best first",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        markerscale=(30 / size) ** 0.5,
    )
    return ax


def learning_rates(s: Sweep, *, ax: Axes | None = None) -> Axes:
    """The final gradient at each rate of a sweep, beside the first, and how each run fared.

    >>> import jaxgd
    >>> ax = jaxgd.plot.learning_rates(jaxgd.sweep_learning_rate(lambda x: (x - 1) ** 2, 0.0))
    """
    slopes, rates, ax = np.asarray(s.runs.history.grad_norm), np.asarray(s.rates), _axes(ax)  # type: ignore[union-attr]
    with np.errstate(all="ignore"):
        left = np.clip(
            np.nan_to_num(slopes[:, -1] / slopes[:, 0], nan=np.inf), np.finfo(slopes.dtype).eps, 1e3
        )
    for verdict, colour, marker in zip(VERDICTS, (5, 2, 4, 1), "so^x"):
        if (members := s.verdicts == verdict).any():
            ax.loglog(
                rates[members],
                left[members],
                marker,
                color=_COLOURS[colour],
                markersize=5,
                label=verdict,
            )
    if (best := float(s.best)) > 0:
        ax.axvline(best, color=_GREY, linestyle="--", linewidth=1, label=f"best: {best:.3g}")
    return _finish(ax, "learning rate", "final gradient / first gradient")


def _lowest(results: Sequence[Any], curves: list[np.ndarray]) -> float:
    """A run that fell without end would flatten the others."""
    sound = [curve for r, curve in zip(results, curves) if r.status != Status.DIVERGED]
    values = np.concatenate(sound or curves)
    return np.min(values, where=np.isfinite(values), initial=np.inf)


def _fine_grid(at: np.ndarray) -> np.ndarray:
    grid = np.union1d(np.linspace(np.nanmin(at), np.nanmax(at), 400), at[np.isfinite(at)])
    if np.any(at > 0):  # for a logarithmic axis
        return np.union1d(grid, np.geomspace(at[at > 0].min(), grid[-1], 400))
    return grid


def _passes_through(f: FitResult, x: Any, grid: Any, at: Any, predicted: Any) -> bool:
    """A model that ties its rows together, as a convolution does, is another curve on a grid."""
    try:
        curve = np.interp(at, grid, np.ravel(f.predict(x)))
    except TypeError, ValueError, IndexError:  # it takes only as many rows as the data have
        return False
    spread = np.ma.masked_invalid(predicted).ptp()
    return not np.any(np.abs(curve - predicted) > spread / 1000)


def _name(data: Any, default: str) -> str:
    return default if np.ndim(data) != 1 or getattr(data, "name", None) is None else str(data.name)


def _error_bars(sigma: np.ndarray, count: int) -> np.ndarray:
    sigma = np.where(sigma > 0, sigma, np.nan)
    is_covariance = sigma.shape == (count, count) and count > 1
    return np.sqrt(sigma.diagonal()) if is_covariance else np.broadcast_to(sigma.ravel(), count)


def _history(r: Any) -> Any:
    if not hasattr(r, "history"):
        raise TypeError(f"expected the result of a solver, not a {type(r).__name__}")
    if r.history is None:
        raise ValueError("this result has no history to draw: pass history=True to the solver")
    if np.ndim(r.status):
        raise ValueError("this result is a batch: pick one with jax.tree.map(lambda a: a[i], r)")
    return r.history


def _evaluate(fun: Callable[..., Any], r: Result, args: Any, points: np.ndarray) -> np.ndarray:
    args = as_arrays(args if isinstance(args, tuple) else (args,), "args")
    leaves, join = split(r.x, is_parameter)
    layout = Layout.of(leaves)

    def value(point: jax.Array) -> jax.Array:
        output = fun(join(layout.unflatten(point)), *args)
        output = output if r.aux is None else output[0]
        entries = as_residuals(output)
        is_scalar = entries.size == 1 and r.method != LevenbergMarquardt.name
        return entries[0] if is_scalar else Loss().value(entries)

    return np.asarray(batch(value, progress=False)(points.astype(layout.dtype)))


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    return pyplot.subplots(figsize=(5.6, 4), layout="constrained")[1]


def _strip_below(ax: Axes) -> Axes:
    if (cell := ax.get_subplotspec()) is None:
        return ax.inset_axes((0, -0.3, 1, 0.27), sharex=ax)
    rows = cell.subgridspec(2, 1, height_ratios=(3.5, 1), hspace=0.04)
    ax.set_subplotspec(rows[0])
    return ax.figure.add_subplot(rows[1], sharex=ax)


def _finish(ax: Axes, xlabel: str, ylabel: str, legend: Any = None) -> Axes:
    """Label the axes. Names come from users, so a dollar sign in one is not a formula."""
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    handles, texts = legend or ax.get_legend_handles_labels()
    if handles:
        for shown, text in zip(
            ax.legend(handles, ["."] * len(texts), edgecolor="none", framealpha=0.85).get_texts(),
            texts,
        ):
            shown.set(text=text, parse_math=False)
    return ax
