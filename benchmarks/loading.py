"""Read, smooth and mask 100 maps on one thread, compared with nilearn's NiftiMasker.

usage: loading.py DERIVATIVES
"""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
from common import get_modulated_path, load_real_maps
from nilearn.maskers import NiftiMasker

from neurosvm._utils.threads import limit_threads
from neurosvm.dataset.maps import Maps, load_matrix

derivatives = Path(sys.argv[1])
with limit_threads(1):
    _, space, labels = load_real_maps(derivatives)
    paths = tuple(get_modulated_path(derivatives, label) for label in itertools.islice(itertools.cycle(labels), 100))
    mask = space.unmask(np.ones(space.masks.sum(), "u1"))["GM"].to_image()
    start = time.process_time()
    actual = load_matrix([Maps(paths)], space, 8)
    neurosvm_seconds = time.process_time() - start
    start = time.process_time()
    expected = NiftiMasker(mask, smoothing_fwhm=8, standardize=None).fit().transform(list(map(str, paths)))
    nilearn_seconds = time.process_time() - start
ratio = nilearn_seconds / neurosvm_seconds
print(f"neurosvm {neurosvm_seconds:.1f} s, nilearn {nilearn_seconds:.1f} s, ratio {ratio:.1f}")
print(f"largest difference {np.abs(actual - expected).max():.1e}")
