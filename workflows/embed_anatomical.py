"""neurosvm's preprocessing as one part of your own Nipype workflow.

usage: python embed_anatomical.py T1W_SCAN OUTPUT_DIR
"""

import sys
from pathlib import Path

from neurosvm.workflows.anatomical import init_anatomical_wf  # first: it turns off Nipype's version check

# isort: split
from nipype import DataSink, Node, Workflow

scan, output_directory = (Path(argument).absolute() for argument in sys.argv[1:])

anatomical = init_anatomical_wf()
anatomical.inputs.inputnode.t1w = [str(scan)]
sink = Node(DataSink(base_directory=str(output_directory)), name="sink")

workflow = Workflow("my_study", base_dir=str(output_directory / "work"))
workflow.connect(anatomical, "outputnode.modulated_gm", sink, "maps")
workflow.run()
