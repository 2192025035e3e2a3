"""The hyperparameter grid of a search."""

import itertools
import math
from typing import Any

from neurosvm.errors import InputError
from neurosvm.learn.learners import get_learner, list_learners
from neurosvm.settings.method import HYPERPARAMETER_NAMES, KERNELS, Candidate, Method

_SIMPLER_WHEN_LARGER = ("nu", "epsilon", "neighbours")
MAX_CANDIDATES = 1000


def list_candidates(method: Method, learner_name: str) -> list[Candidate]:
    """List every combination of the hyperparameter values that apply.

    Parameters
    ----------
    method : Method
    learner_name : str

    Returns
    -------
    list of dict
        Each has a kernel and one value for each hyperparameter. The simplest comes first.

    Raises
    ------
    InputError
        If there are over `MAX_CANDIDATES`, or if `method` sets a hyperparameter that none has.
    """
    learner = get_learner(learner_name)
    kernels: list[Any] = [name for name in KERNELS if name in method.kernel]
    kernels += filter(callable, method.kernel)
    constants = {name: value for name, value in learner.default_parameters.items() if name not in HYPERPARAMETER_NAMES}
    candidates: list[Candidate] = []
    for kernel in kernels or [learner.default_kernel]:
        defaults = {**learner.default_parameters, **KERNELS.get(kernel, {})}
        grid = {
            name: sorted(set(getattr(method, name)) or [defaults[name]], reverse=name in _SIMPLER_WHEN_LARGER)
            for name in HYPERPARAMETER_NAMES
            if name in defaults
        }
        if len(candidates) + math.prod(map(len, grid.values())) > MAX_CANDIDATES:
            raise InputError(f"the search has over {MAX_CANDIDATES:,} combinations of values; list fewer")
        for values in itertools.product(*grid.values()):
            candidates.append({"kernel": kernel, **dict(zip(grid, values, strict=True)), **constants})
    for name in HYPERPARAMETER_NAMES:
        if getattr(method, name) and not any(name in candidate for candidate in candidates):
            raise InputError(f"`{name}` would have no effect: it is for {', '.join(_list_parameter_owners(name))}")
    return candidates


def _list_parameter_owners(parameter: str) -> list[str]:
    learners = [name for name in list_learners() if parameter in get_learner(name).default_parameters]
    return learners + [name for name, defaults in KERNELS.items() if parameter in defaults]
