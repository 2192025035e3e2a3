"""The base classes of the interfaces."""

import logging
import time
from pathlib import Path
from typing import Any

from nipype.interfaces.base import BaseInterfaceInputSpec, SimpleInterface, traits

from neurosvm import METHOD_VERSION, __version__
from neurosvm._utils.threads import limit_threads

logger = logging.getLogger(__name__)

Matrix = traits.List(traits.List(traits.Float))


class VersionedInputSpec(BaseInterfaceInputSpec):
    """Inputs that include neurosvm's version, so that a kept work directory is not reused after an upgrade."""

    version = traits.Str(f"{__version__}+{METHOD_VERSION}", usedefault=True)


class Interface(SimpleInterface):
    """An interface whose subclass implements `compute_outputs`.

    Attributes
    ----------
    error : BaseException or None
        The exception from `compute_outputs`. Nipype propagates only the text of a traceback, even for Ctrl-C.
    """

    error: BaseException | None = None

    def __init__(self, **inputs: Any) -> None:
        super().__init__(resource_monitor=False, **inputs)

    def compute_outputs(self, directory: Path) -> dict[str, Any]:
        """Compute the outputs, write any new files to the node's `directory`, and return the outputs by name."""
        raise NotImplementedError

    @limit_threads()
    def _run_interface(self, runtime: Any) -> Any:
        start = time.perf_counter()
        try:
            outputs = self.compute_outputs(Path(runtime.cwd))
        except BaseException as error:
            self.error = error
            raise
        logger.debug(f"{Path(runtime.cwd).name} took {time.perf_counter() - start:.1f} s")
        self._results = {name: str(value) if isinstance(value, Path) else value for name, value in outputs.items()}
        return runtime
