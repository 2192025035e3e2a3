"""The registry of learners, which the option `machine` names. The parser imports it, so it defers slow imports."""

from typing import TYPE_CHECKING

from neurosvm.learn.registry import Registry

if TYPE_CHECKING:
    from neurosvm.learn.learners.base import Learner

_BUILTIN_LEARNERS = {
    "c-svc": "neurosvm.learn.learners.c_svc:CSVC",
    "nu-svc": "neurosvm.learn.learners.nu_svc:NuSVC",
    "epsilon-svr": "neurosvm.learn.learners.epsilon_svr:EpsilonSVR",
    "nu-svr": "neurosvm.learn.learners.nu_svr:NuSVR",
    "one-class": "neurosvm.learn.learners.one_class:OneClassSVM",
    "knn": "neurosvm.learn.learners.knn:NearestNeighbours",
    "kernel-ridge": "neurosvm.learn.learners.kernel_ridge:KernelRidge",
    "gp": "neurosvm.learn.learners.gaussian_process:GaussianProcess",
    "mkl": "neurosvm.learn.learners.mkl:MultipleKernelSVM",
}
DEFAULT_CLASSIFIER = "c-svc"
DEFAULT_REGRESSOR = "epsilon-svr"

_registry: "Registry[Learner]" = Registry("machine", _BUILTIN_LEARNERS)


def list_learners() -> list[str]:
    """Return the names that `machine` accepts."""
    return _registry.list_names()


def get_learner(name: str) -> "Learner":
    """Return the learner registered as `name`, or raise `InputError`."""
    return _registry.get_instance(name)


def register_learner(name: str, learner: "str | type[Learner]") -> None:
    """Make a learner available in this process as ``machine=name``.

    Parameters
    ----------
    name : str
        A name that is not in use.
    learner : type or str
        A subclass of `neurosvm.learn.learners.base.Learner`, or ``"module:Class"`` to import it on first use.
    """
    _registry.register(name, learner)


def unregister_learner(name: str) -> None:
    """Undo `register_learner` for `name`."""
    _registry.unregister(name)


def get_saved_model_learner(kernel: str) -> "Learner":
    """Return the learner that computes the outputs of a saved model, which stores no learner name.

    Parameters
    ----------
    kernel : str
        The stored kernel name.

    Returns
    -------
    Learner
        The built-in learner that has `kernel` as its fixed kernel. Every other saved model is a kernel
        expansion, which the default classifier evaluates.
    """
    for name in _BUILTIN_LEARNERS:
        learner = get_learner(name)
        if not learner.accepts_kernel and learner.default_kernel == kernel:
            return learner
    return get_learner(DEFAULT_CLASSIFIER)
