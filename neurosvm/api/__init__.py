"""The analyses as Python objects: images and DataFrames in, images and DataFrames out."""

from neurosvm.api.decoder import ImageDecoder
from neurosvm.api.glm import ContrastResult, SecondLevelGLM
from neurosvm.api.normative import NormativeModel
from neurosvm.api.results import Results, load_results

__all__ = ["ContrastResult", "ImageDecoder", "NormativeModel", "Results", "SecondLevelGLM", "load_results"]
