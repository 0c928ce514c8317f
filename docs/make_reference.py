"""Write `reference.md` from the docstrings: python docs/make_reference.py"""

import inspect
import re
from pathlib import Path

import jaxgd

GROUPS = {
    "Minimising": "minimize least_squares GD BFGS LBFGS Newton Result History Status "
    "ConvergenceWarning covariance Covariance",
    "Fitting": "fit fit_many each FitResult FitResult.predict FitResult.band",
    "Many problems": "batch multistart MultistartResult Minima particle_swarm",
    "Learning": "train TrainResult sweep_learning_rate Sweep",
    "Penalties": "prox prox.l1 prox.elastic_net prox.group_lasso prox.projection",
    "Plots": "plot plot.path plot.convergence plot.fit plot.maps plot.basins plot.learning_rates",
}


def signature(thing):
    is_method = isinstance(thing, type) and thing.__name__ in ("GD", "BFGS", "LBFGS", "Newton")
    if not (inspect.isfunction(thing) or is_method):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"`{thing.__name__}{inspect.Signature(bare)}`\n\n"


def as_markdown(docstring):
    prose, prompt, example = docstring.partition(">>> ")
    prose = re.sub(r"^(Args|Attributes):\n", "", prose, flags=re.M)
    prose = re.sub(r"^    ([\w, ]+): ", r"- `\1`: ", prose, flags=re.M)
    prose = re.sub(r"^ {8}", "  ", prose, flags=re.M)
    return prose.strip() + (f"\n\n```pycon\n{prompt}{example}\n```" if example else "")


def render():
    parts = ["# API reference", "Made from the docstrings by `python docs/make_reference.py`."]
    for title, names in GROUPS.items():
        parts.append(f"## {title}")
        for name in names.split():
            thing = jaxgd
            for attribute in name.split("."):
                thing = getattr(thing, attribute)
            parts.append(f"### {name}\n\n{signature(thing)}{as_markdown(inspect.getdoc(thing))}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render(), encoding="utf-8")
