"""Connect and run Nipype graphs."""

import logging
from pathlib import Path

from nipype import Node, Workflow


def connect_fields(workflow: Workflow, source: Node, target: Node, *fields: str) -> None:
    """In `workflow`, connect each of the output `fields` of `source` to the input of that name of `target`."""
    workflow.connect([(source, target, [(field, field) for field in fields])])


def run_workflow(workflow: Workflow, work_dir: Path) -> None:
    """Run a workflow in this process, whose nodes share the cores through threads.

    Parameters
    ----------
    workflow : Workflow
        Of neurosvm's interfaces. An exception of one of them is raised as it is.
    work_dir : Path
        For the nodes' files.
    """
    errors = []

    def record_error(node: Node, status: str) -> None:
        if status == "exception" and getattr(node.interface, "error", None):
            errors.append(node.interface.error)

    workflow.base_dir = str(work_dir)
    workflow.config["execution"] |= {
        "create_report": "false",
        "crashdump_dir": str(work_dir),
        "crashfile_format": "txt",
        "stop_on_first_crash": "true",
        "remove_unnecessary_outputs": "false",
    }
    logger = logging.getLogger("nipype.workflow")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        workflow.run(plugin="Linear", plugin_args={"status_callback": record_error})
    except Exception:
        if errors:
            raise errors[0] from errors[0].__cause__
        raise
    finally:
        logger.disabled = was_disabled
