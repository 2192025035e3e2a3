"""The preprocessing result of one session."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class PreprocessedSession:
    """The maps and measures of one session, or the reason why it has none.

    Attributes
    ----------
    participant_id, session_id : str
        With their `sub-` and `ses-`. `session_id` is None without sessions.
    method_version : int
        The preprocessing method.
    failure : str or None
        Why the scan was rejected. The remaining attributes are then empty.
    rating : str or None
        "good", "fair" or "poor".
    run_count : int
        The number of runs that were averaged.
    measures : dict of str to float
        Quality measures, and tissue volumes in ml.
    region_ml : dict of str to float
        The grey matter of each AAL region, in ml.
    modulated_maps : dict of str to Path
        The modulated map of "GM" and of "WM".
    """

    participant_id: str
    session_id: str | None
    method_version: int
    failure: str | None = None
    rating: str | None = None
    run_count: int = 0
    measures: dict[str, float] = field(default_factory=dict)
    region_ml: dict[str, float] = field(default_factory=dict)
    modulated_maps: dict[str, Path] = field(default_factory=dict)
