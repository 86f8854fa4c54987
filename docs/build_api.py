"""Writes api.md from the docstrings: `uv run python docs/build_api.py`."""

import inspect
import re
from pathlib import Path

import pointfit as pf

SECTIONS = {
    "Fitting": "fit Fit Mode Finding ModelError FitError likelihood Likelihood",
    "Errors and intervals": "summary covariance Covariance profile Profile bootstrap Bootstrap "
    "derive predict",
    "Tests and comparisons": "lr_test wald_test score_test information_test TestResult compare "
    "log_evidence Evidence sample_posterior compare_posterior PosteriorComparison",
    "Reporting and checking": "anova marginal_means marginal_effects table "
    "residuals simulate influence",
    "Export and files": "to_arviz save load",
    "Plots": "plot_forest plot_approximation plot_profile plot_contour plot_bootstrap plot_path "
    "plot_residuals",
}
MEMBERS = {
    "Fit": "conditional cross_entropy edf",
    "Likelihood": "loglik score information",
    "Profile": "contour",
}


def call(name, thing):
    """The signature without its annotations, which the docstrings give in words."""
    if not inspect.isfunction(thing):
        return name
    own = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in own if p.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def markdown(thing):
    """A numpydoc docstring, with each of its sections as a list."""
    text, *sections = re.split(r"\n\n(\w+)\n-+\n", inspect.getdoc(thing).replace("``", "`"))
    parts = [text]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        items = []
        for head, detail in re.findall(r"^(\S.*)((?:\n +.*)*)", body, re.MULTILINE):
            name, _, kind = head.partition(" : ")
            item = f"- `{name}`" + (f" ({kind})" if kind else "")
            items.append(item + (f": {' '.join(detail.split())}" if detail else ""))
        parts.append(f"{title}:\n\n" + "\n".join(items))
    return "\n\n".join(parts)


def page():
    listed = [name for names in SECTIONS.values() for name in names.split()]
    if differing := set(listed) ^ set(pf.__all__):
        raise SystemExit(f"SECTIONS and pointfit.__all__ differ in {sorted(differing)}.")
    parts = ["# API reference", "Written from the docstrings by `uv run python docs/build_api.py`."]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            thing = getattr(pf, name)
            parts.append(f"### {name}")
            parts += [f"`pf.{call(name, thing)}`"] if inspect.isfunction(thing) else []
            parts.append(markdown(thing))
            for member in MEMBERS.get(name, "").split():
                own = getattr(thing, member)
                parts.append(f"`{name}.{call(member, own)}`: {markdown(own)}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
