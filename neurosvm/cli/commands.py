"""Build the settings from parsed arguments, and run the command.

Each command imports its implementation when it runs, so that the help and argument errors need no scientific library.
"""

import os
from argparse import Namespace
from dataclasses import fields
from typing import Any, TypeVar

from neurosvm._utils.cache import CACHE_VARIABLE, find_persistent_cache, get_cache_directory
from neurosvm.cli.messages import print_import_report, print_summary
from neurosvm.errors import InputError
from neurosvm.settings import Analysis, Prepared, Resources, Scans

Settings = TypeVar("Settings", Analysis, Prepared, Resources, Scans)


def run_command(arguments: Namespace) -> int:
    """Run a command.

    Parameters
    ----------
    arguments : argparse.Namespace
        From `neurosvm.cli.parser.parse_arguments`.

    Returns
    -------
    int
        The exit status.
    """
    if arguments.command == "import":
        return _run_import(arguments)
    scans = _build_settings(Scans, arguments)
    resources = _build_settings(Resources, arguments)
    if arguments.command == "submit":
        return _run_submit(arguments, scans)
    _configure_cache(arguments)
    if arguments.command == "participant":
        return _run_participant(arguments, scans, resources)
    if arguments.command == "predict":
        _run_predict(arguments, scans, resources)
    elif arguments.command == "demo":
        _run_demo(arguments, resources)
    else:
        _run_analysis(arguments, scans, resources)
    return 0


def _build_settings(settings_class: type[Settings], arguments: Namespace) -> Settings:
    values = {field.name: getattr(arguments, field.name, None) for field in fields(settings_class)}
    given_values: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    return settings_class(**given_values)


def _run_import(arguments: Namespace) -> int:
    from neurosvm.importing import run_import

    report = run_import(arguments.source, arguments.bids_dir, arguments.pattern)
    print_import_report(report, arguments.bids_dir)
    return 1 if report.failed else 0


def _run_participant(arguments: Namespace, scans: Scans, resources: Resources) -> int:
    from neurosvm.workflows.participant import run_participant

    failures = run_participant(arguments.bids_dir, arguments.output_dir, scans, resources)
    return 1 if failures else 0


def _run_predict(arguments: Namespace, scans: Scans, resources: Resources) -> None:
    from neurosvm.workflows.predict import run_predict

    summary = run_predict(
        arguments.model,
        arguments.input,
        arguments.output_dir,
        images=arguments.images,
        participants=arguments.participants,
        fwhm=arguments.fwhm,
        scans=scans,
        resources=resources,
    )
    print_summary(summary, arguments.output_dir)


def _run_demo(arguments: Namespace, resources: Resources) -> None:
    from neurosvm.demo import run_demo

    summary = run_demo(arguments.output_dir, resources)
    print_summary(summary, arguments.output_dir / "group" / summary["name"])


def _run_analysis(arguments: Namespace, scans: Scans, resources: Resources) -> None:
    """Run `group` or `analyze`."""
    if arguments.target is None and arguments.formula is None:
        raise InputError(f"{arguments.command} needs --target, the column to test and predict, or --formula")
    analysis = _build_settings(Analysis, arguments)

    from neurosvm.workflows.group import run_analyze, run_group

    if arguments.command == "group":
        summary = run_group(arguments.bids_dir, arguments.output_dir, analysis, scans, resources)
    else:
        prepared = _build_settings(Prepared, arguments)
        summary = run_analyze(arguments.table, arguments.output_dir, analysis, prepared, resources)
    if summary:
        print_summary(summary, arguments.output_dir / "group" / summary["name"])


def _run_submit(arguments: Namespace, scans: Scans) -> int:
    from neurosvm.cluster import Submission, run_submit
    from neurosvm.cluster.settings import Cluster

    analysis_names = {field.name for field in fields(Analysis)} - {field.name for field in fields(Scans)}
    has_analysis = arguments.target is not None or arguments.formula is not None
    if not has_analysis and any(getattr(arguments, name) is not None for name in analysis_names):
        raise InputError(f"{arguments.recipe} has options of an analysis, and needs its target or formula")
    submission = Submission(
        bids_dir=arguments.bids_dir,
        output_dir=arguments.output_dir,
        analysis=_build_settings(Analysis, arguments) if has_analysis else None,
        scans=scans,
        cluster=Cluster.from_table(arguments.cluster, arguments.recipe),
        work_dir=arguments.work_dir,
    )
    return run_submit(submission, wait=bool(arguments.wait), dry_run=bool(arguments.dry_run))


def _configure_cache(arguments: Namespace) -> None:
    """Without a home directory, as in a container, cache the compiled kernels in the output directory."""
    if find_persistent_cache() is None:
        from neurosvm.outputs.directory import check_output_directory

        input_path = getattr(arguments, "bids_dir", None) or getattr(arguments, "input", None)
        input_directory = input_path if input_path and input_path.is_dir() else None
        check_output_directory(arguments.output_dir, input_directory)
        os.environ[CACHE_VARIABLE] = str(arguments.output_dir.absolute() / ".cache" / str(os.getuid()))
    os.environ.setdefault("MPLCONFIGDIR", str(get_cache_directory() / "matplotlib"))
