"""Preprocessing of T1-weighted scans: volumes in, volumes out, with no file names.

Each stage belongs to one level, which is the unit of data that it takes.

Subject level: the sessions of one subject, for longitudinal maps.
    `neurosvm.preprocess.subject`
        The subject's template, which then passes through the scan level.
    `neurosvm.preprocess.longitudinal.change`
        Each session's tissue amounts, relative to that template.

Session level: the repeated runs of one session, reduced to one scan.
    `neurosvm.preprocess.realign`
        Rigid realignment and averaging. A session with one run skips it.

Scan level: one image, in this order.
    `neurosvm.preprocess.conform`
        RAS axis order and a standard intensity scale. `segment` and `realign_runs` both start with it.
    `neurosvm.preprocess.segment`
        GM, WM and CSF fractions in native space.
    `neurosvm.preprocess.normalise`
        The warp to the template, and the modulated maps.
    `neurosvm.preprocess.quality`
        Rejection criteria and the quality rating.

The subpackages `longitudinal`, `registration` and `segmentation` hold the algorithms of these stages, and import no
stage.

The defaults of the ``*Parameters`` dataclasses are part of the preprocessing method, which stored derivatives and
saved models depend on. A change to any output value requires a new ``METHOD_VERSION``.
"""
