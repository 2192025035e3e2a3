"""The steps of `neurosvm.preprocess.segment`: head model, denoising, tissue intensities and fractions."""
