"""The workflow that converts one session's T1 scans to modulated tissue maps."""

from nipype import IdentityInterface, Node, Workflow

from neurosvm.interfaces.anatomical import Modulate, Normalise, Realign, Segment
from neurosvm.workflows.graph import connect_fields

_NODE_OUTPUTS = {
    "realign": ("reference", "transforms"),
    "segment": ("tissues", "corrected", "pose", "skull_stripped"),
    "normalise": ("warp", "measures"),
    "modulate": ("modulated_gm", "modulated_wm", "region_ml"),
}
OUTPUT_FIELDS = [field for fields in _NODE_OUTPUTS.values() for field in fields]


def init_anatomical_wf(*, name: str = "anatomical_wf") -> Workflow:
    """Build the graph that realigns, segments, normalises and modulates.

    A scan's world coordinates are those that ITK reads from its header.

    Parameters
    ----------
    name : str
        The workflow's name.

    Returns
    -------
    Workflow
        With these nodes.

        inputnode
            t1w: a list of paths, the repeated runs of one session
        outputnode
            reference: the scan, or the average of the runs, on whose voxels the native maps lie
            transforms: for each run, the rigid 4 x 4 matrix from the reference's world coordinates to the run's
            tissues: GM, WM and CSF fractions as one 4D image, cropped to the head
            corrected: the denoised scan without its bias field, cropped likewise
            skull_stripped: whether the reference holds only the brain
            pose: the 4 x 4 affine from the template's world coordinates to the reference's
            warp: the whole transform, as an ITK displacement field on the template's grid
            modulated_gm, modulated_wm: unsmoothed maps in the template's space
            measures: quality measures, and tissue volumes in ml
            region_ml: the grey matter of each AAL region, in ml
    """
    inputnode = Node(IdentityInterface(fields=["t1w"]), name="inputnode")
    realign = Node(Realign(), name="realign")
    segment = Node(Segment(), name="segment")
    normalise = Node(Normalise(), name="normalise")
    modulate = Node(Modulate(), name="modulate")
    outputnode = Node(IdentityInterface(fields=OUTPUT_FIELDS), name="outputnode")

    workflow = Workflow(name)
    connect_fields(workflow, inputnode, realign, "t1w")
    connect_fields(workflow, realign, segment, "reference")
    connect_fields(workflow, segment, normalise, "tissues", "pose", "measures")
    connect_fields(workflow, segment, modulate, "tissues")
    connect_fields(workflow, normalise, modulate, "warp")
    for node in (realign, segment, normalise, modulate):
        connect_fields(workflow, node, outputnode, *_NODE_OUTPUTS[node.name])
    return workflow
