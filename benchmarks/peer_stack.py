"""The fastest peer stack on one scan: deepbet, N4, greedy, Atropos from k-means, and modulation.

Run it with the Python environment of those tools (see docs/benchmarks.md). It writes the modulated grey matter and
prints each step's CPU seconds as JSON. Imports are not counted. With --accurate it is the most accurate stack, in which
Atropos starts from nilearn's tissue templates; OUTPUT is then the scan's GM and WM probabilities.

    peer_stack.py SCAN TEMPLATE OUTPUT [--accurate]
"""

import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"):
    os.environ[variable] = "1"

import ants  # noqa: E402
import nibabel as nib  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from deepbet import BrainExtraction  # noqa: E402
from picsl_greedy import Greedy3D  # noqa: E402

cpu_seconds = {}


@contextmanager
def cpu_timer(step):
    start = time.process_time()
    yield
    cpu_seconds[step] = time.process_time() - start


def segment_with_priors(brain, mask, output, work_directory):
    from nilearn import datasets

    # The priors pass through files, which round the origin; Atropos needs the scan's to be rounded alike.
    brain = ants.image_read(f"{work_directory}/brain.nii")
    mask = brain.new_image_like(mask.numpy())
    gm, wm = datasets.load_mni152_gm_template(1), datasets.load_mni152_wm_template(1)
    priors = []
    for image in (gm, wm):
        nib.Nifti1Image(image.get_fdata(dtype="f4"), image.affine).to_filename(f"{work_directory}/prior.nii")
        Greedy3D().execute(
            f"-threads 1 -V 0 -rf {work_directory}/brain.nii -rm {work_directory}/prior.nii "
            f"{work_directory}/native.nii -r {work_directory}/affine.mat,-1 {work_directory}/inverse.nii"
        )
        priors.append(ants.image_read(f"{work_directory}/native.nii").numpy())
    priors = [np.maximum(prior, 0.01) for prior in (1 - sum(priors), *priors)]
    priors = [brain.new_image_like(prior / sum(priors)) for prior in priors]
    classes = ants.atropos(a=brain, x=mask, i=priors, m="[0.1,1x1x1]", c="[5,0]", priorweight=0.25)
    tissues = np.stack([image.numpy() for image in classes["probabilityimages"][1:]], axis=-1)
    nib.Nifti1Image(tissues, nib.load(f"{work_directory}/brain.nii").affine).to_filename(output)


def run_pipeline(scan, template, output, work_directory, is_accurate):
    torch.set_num_threads(1)
    with cpu_timer("strip"):
        BrainExtraction(no_gpu=True).run(scan, mask_path=f"{work_directory}/mask.nii")
        mask = ants.image_read(f"{work_directory}/mask.nii")
        dilated_mask = ants.iMath(mask, "MD", 3)
        head, mask = (ants.crop_image(image, dilated_mask) for image in (ants.image_read(scan), mask))
    with cpu_timer("bias"):
        brain = ants.n4_bias_field_correction(head, mask) * mask
        brain.to_file(f"{work_directory}/brain.nii")
    with cpu_timer("register"):
        shared_options = f"-threads 1 -V 0 -i {template} {work_directory}/brain.nii -m NCC 2x2x2 -n 100x50x10"
        Greedy3D().execute(f"{shared_options} -a -dof 12 -ia-image-centers -o {work_directory}/affine.mat")
        inverse = f" -oinv {work_directory}/inverse.nii" if is_accurate else ""
        Greedy3D().execute(f"{shared_options} -it {work_directory}/affine.mat -o {work_directory}/warp.nii{inverse}")
    if is_accurate:
        segment_with_priors(brain, mask, output, work_directory)
        return
    with cpu_timer("segment"):
        classes = ants.atropos(a=brain, x=mask, i="kmeans[3]", m="[0.1,1x1x1]", c="[5,0]")
        classes["probabilityimages"][1].to_file(f"{work_directory}/gm.nii")
    with cpu_timer("modulate"):
        Greedy3D().execute(
            f"-threads 1 -V 0 -rf {template} -rm {work_directory}/gm.nii {work_directory}/warped.nii "
            f"-rc {work_directory}/composite.nii -r {work_directory}/warp.nii {work_directory}/affine.mat"
        )
        warped = nib.load(f"{work_directory}/warped.nii")
        field = nib.load(f"{work_directory}/composite.nii")
        displacements = np.squeeze(field.get_fdata()) * [-1, -1, 1]
        gradients = np.stack(np.gradient(displacements, axis=(0, 1, 2)), axis=-1) + field.affine[:3, :3]
        jacobian = np.linalg.det(gradients) / np.linalg.det(field.affine)
        nib.Nifti1Image((warped.get_fdata() * jacobian).astype("f4"), warped.affine).to_filename(output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_pipeline(*sys.argv[1:4], directory, "--accurate" in sys.argv)
    print(json.dumps(cpu_seconds))
