"""What the user asked to maximise, checked against the model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pointfit.errors import ModelError, listing
from pointfit.model.structure import ModelGraph


def names_in(given: Any) -> tuple[str, ...]:
    """One variable or several, by name or in person."""
    single = isinstance(given, str) or hasattr(given, "owner")
    return tuple(str(getattr(item, "name", item)) for item in ([given] if single else given))


@dataclass(frozen=True)
class Request:
    """The arguments of `fit` that define its objective."""

    flat: bool | tuple[str, ...] = False
    fixed: Mapping[str, Any] = field(default_factory=dict)
    integrate: tuple[str, ...] | None = None
    potentials: Mapping[str, str] = field(default_factory=dict)
    weights: Any = None
    jacobian: bool = False
    jeffreys: bool = False
    quadrature: int | None = 1
    rule: tuple[Any, ...] = ()  # how the effects are integrated, once `quadrature=None` has chosen
    coefficients: tuple[str, ...] = ()  # those in `integrate` whose priors `flat` may drop
    is_sampled: bool = False  # whether `weights` are inverse probabilities, not frequencies
    coefficient_rule: tuple[Any, ...] = ()  # as `rule`, where REML's joint mode will not do
    aliased: tuple[tuple[str, int, float], ...] = ()  # REML's redundant coefficients; see build.py

    def drops(self, name: str) -> bool:
        """Whether this variable's prior is dropped. Integrated effects keep their density."""
        asked = self.flat if isinstance(self.flat, bool) else name in self.flat
        return asked and (name in self.coefficients or name not in (self.integrate or ()))

    def role(self, graph: ModelGraph, potential: str) -> str | None:
        """A Potential is the likelihood when nothing else is; otherwise the user must say."""
        return self.potentials.get(potential, None if graph.observed else "likelihood")

    def check(self, graph: ModelGraph) -> None:
        listed = () if isinstance(self.flat, bool) else self.flat
        _all_known("flat", listed, [*graph.unknowns, *graph.potential_sources], "free variable")
        _all_known("integrate", self.integrate or (), graph.unknowns, "free variable")
        _all_known("potentials", self.potentials, graph.potential_sources, "Potential")
        for name, declared in self.potentials.items():
            if declared not in ("likelihood", "prior"):
                raise ModelError(
                    f'`potentials` must call `{name}` "likelihood" or "prior", not {declared!r}.'
                )
        roles = {name: self.role(graph, name) for name in graph.potential_sources}
        if not graph.observed and "likelihood" not in roles.values():
            raise ModelError("Every Potential is declared a prior, so the model has no likelihood.")
        for name, role in roles.items():
            if role is None and self.drops(name):
                raise ModelError(
                    f"`flat` cannot tell whether the Potential `{name}` is a prior. Say so with "
                    f'potentials={{"{name}": "likelihood"}} or potentials={{"{name}": "prior"}}.'
                )
        for name in self.integrate or ():
            if name in self.coefficients and any(k.partition("[")[0] == name for k in self.fixed):
                raise ModelError(
                    f"REML integrates out all of `{name}`, so no part of it can be in `fixed`. "
                    "Take that column out of the model, or leave out reml=True."
                )
            is_dropped = name in listed and name not in self.coefficients
            if is_dropped or any(key.partition("[")[0] == name for key in self.fixed):
                raise ModelError(
                    f"`{name}` is in `integrate`, so it cannot be in `flat` or `fixed`."
                )
        if self.is_sampled and self.integrate:
            raise ModelError(
                "`sampling_weights` cannot be combined with `integrate` or `reml`: weighting the "
                "rows within a group biases its variance. Leave the effects out of the model, and "
                'give the groups as clusters: pf.covariance(fit, "sandwich", cluster=groups).'
            )
        points = 1 if self.quadrature is None else self.quadrature
        if not (points == int(points) and 1 <= points <= 100):
            raise ModelError("`quadrature` must be a whole number of points from 1 to 100.")
        if points > 1 and not self.integrate:
            raise ModelError("`quadrature` needs effects to integrate: name them in `integrate`.")
        self._check_unknowns(graph)

    def _check_unknowns(self, graph: ModelGraph) -> None:
        for name in graph.relevant:
            if name in self.fixed or name in (self.integrate or ()):
                continue
            if graph.unknowns[name].is_discrete:
                raise ModelError(
                    f"`{name}` is a discrete unknown that the data depend on. Hold it with "
                    f'fixed={{"{name}": value}}, or sum it out with integrate=["{name}"].'
                )
            if _holds_missing_values(graph, name) and self.integrate != ():
                raise ModelError(
                    f"`{name}` holds missing values that other data depend on, and maximising over "
                    f'them would bias the fit. Integrate them out with integrate=["{name}"].'
                )


def _holds_missing_values(graph: ModelGraph, name: str) -> bool:
    observed = graph.observed.get(name.removesuffix("_unobserved") + "_observed")
    return observed is not None and bool(observed.present)


def never_maximised(graph: ModelGraph) -> list[str]:
    """The discrete unknowns and missing values that the data depend on."""
    unknowns = graph.unknowns
    return [n for n in graph.relevant if unknowns[n].is_discrete or _holds_missing_values(graph, n)]


def _all_known(argument: str, names: Iterable[str], known: Iterable[str], kind: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise ModelError(
                f"`{argument}` names `{name}`, which is not a {kind} of the model. "
                f"The model has: {listing(known, 12) or 'none'}."
            )
