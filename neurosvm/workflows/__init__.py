"""Nipype builders (`init_*_wf`), and the functions that run them for each command."""

import neurosvm.interfaces  # noqa: F401  (keeps Nipype offline)
