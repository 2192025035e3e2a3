"""The workflow that converts the sessions of one subject to longitudinal tissue maps."""

from nipype import IdentityInterface, Node, Workflow

from neurosvm.interfaces.anatomical import Normalise, Segment
from neurosvm.interfaces.longitudinal import BuildTemplate, MeasureChanges, ModulateSessions
from neurosvm.workflows.graph import connect_fields

_NODE_OUTPUTS = {
    "build_template": ("accepted", "failures"),
    "measure_changes": ("volumes_ml",),
    "modulate": ("modulated_gm", "modulated_wm", "region_ml"),
}
OUTPUT_FIELDS = [field for fields in _NODE_OUTPUTS.values() for field in fields]


def init_longitudinal_wf(*, name: str = "longitudinal_wf") -> Workflow:
    """Build the graph that segments and normalises a subject's template once, and measures each session against it.

    Parameters
    ----------
    name : str
        The workflow's name.

    Returns
    -------
    Workflow
        With these nodes.

        inputnode
            t1w: a list of paths, one scan for each session
            names: a distinct name for each session
        outputnode
            accepted: the names of the sessions that the lists below describe, in their order
            failures: why each other session was rejected, by name
            modulated_gm, modulated_wm: lists of unsmoothed maps in the template's space
            volumes_ml: a list of the GM, WM, CSF and intracranial volumes
            region_ml: a list of the grey matter of each AAL region
    """
    inputnode = Node(IdentityInterface(fields=["t1w", "names"]), name="inputnode")
    build_template = Node(BuildTemplate(), name="build_template")
    segment = Node(Segment(), name="segment")
    normalise = Node(Normalise(), name="normalise")
    measure_changes = Node(MeasureChanges(), name="measure_changes")
    modulate = Node(ModulateSessions(), name="modulate")
    outputnode = Node(IdentityInterface(fields=OUTPUT_FIELDS), name="outputnode")

    workflow = Workflow(name)
    connect_fields(workflow, inputnode, build_template, "t1w", "names")
    workflow.connect(build_template, "template", segment, "reference")
    connect_fields(workflow, segment, normalise, "tissues", "pose", "measures")
    connect_fields(workflow, segment, measure_changes, "tissues", "corrected")
    connect_fields(workflow, build_template, measure_changes, "sessions")
    connect_fields(workflow, measure_changes, modulate, "amounts")
    connect_fields(workflow, normalise, modulate, "warp")
    for node in (build_template, measure_changes, modulate):
        connect_fields(workflow, node, outputnode, *_NODE_OUTPUTS[node.name])
    return workflow
