"""Orthographic views of the template's cortical surface, rendered by ray casting."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel.affines import apply_affine
from scipy.ndimage import gaussian_filter

from neurosvm._utils.typing import Array
from neurosvm.atlas import load_tissue_template
from neurosvm.images import Grid, Volume, resample, sample_points

_PIXEL_MM = 0.5  # between rays
_STEP_MM = 1.5  # along a ray
_MID_CORTEX_LEVEL = 0.42  # the isosurface of white matter plus half of grey matter
_SAMPLING_DEPTH_STEPS = 0.7  # a map is sampled this far behind the surface


@dataclass(frozen=True)
class _Camera:
    """Parallel rays that run along x, in the `direction` 1 or -1."""

    title: str
    start_x_mm: float
    direction: int
    length_mm: float


_CAMERAS = (
    _Camera("Left, lateral", start_x_mm=-78, direction=1, length_mm=77),
    _Camera("Left, medial", start_x_mm=-2, direction=-1, length_mm=76),
    _Camera("Right, medial", start_x_mm=2, direction=1, length_mm=76),
    _Camera("Right, lateral", start_x_mm=78, direction=-1, length_mm=77),
)


@dataclass(frozen=True, eq=False)
class SurfaceView:
    """One view of a hemisphere.

    Attributes
    ----------
    title : str
    mask : ndarray of bool, shape (height, width)
        The pixels whose ray intersects the surface.
    shading : ndarray of shape (height, width)
        A brightness factor from 0.2 to 1.
    points : ndarray of shape (pixels in `mask`, 3)
        Where each pixel samples a map, in MNI millimetres.
    """

    title: str
    mask: Array
    shading: Array
    points: Array

    def sample_volume(self, volume: Volume) -> Array:
        """Sample `volume` on the surface, as (height, width) with zero outside `mask`."""
        values = np.zeros(self.mask.shape, np.float32)
        values[self.mask] = sample_points(volume, self.points)
        return values


@cache
def render_surface_views() -> list[SurfaceView]:
    """Render the lateral and medial view of each hemisphere, from left to right. The result is cached."""
    template = load_tissue_template()
    level_set = template.with_data(template.data[1] + 0.5 * template.data[0])
    return [_cast_rays(level_set, camera) for camera in _CAMERAS]


def _cast_rays(level_set: Volume, camera: _Camera) -> SurfaceView:
    # The grid's axes run along the ray, down, and to the image's right. Looking along +x, anterior is on the left.
    affine = np.array(
        [
            [camera.direction * _STEP_MM, 0, 0, camera.start_x_mm],
            [0, 0, -camera.direction * _PIXEL_MM, -17 + 94 * camera.direction],
            [0, -_PIXEL_MM, 0, 86],
            [0, 0, 0, 1],
        ]
    )
    shape = (int(camera.length_mm / _STEP_MM), int(156 / _PIXEL_MM), int(188 / _PIXEL_MM))
    levels = resample(level_set, Grid(shape, affine)).data
    is_inside = levels > _MID_CORTEX_LEVEL
    mask = np.asarray(is_inside.any(axis=0))
    # Interpolate linearly between the first step inside the surface and the step before it.
    first_step = is_inside.argmax(axis=0)
    inner_level = np.take_along_axis(levels, first_step[None], 0)[0]
    outer_level = np.take_along_axis(levels, np.maximum(first_step[None] - 1, 0), 0)[0]
    overshoot = (inner_level - _MID_CORTEX_LEVEL) / np.maximum(inner_level - outer_level, 1e-6) * (first_step > 0)
    depth_steps = np.where(mask, first_step - overshoot, len(levels))
    points = apply_affine(affine, np.c_[depth_steps[mask] + _SAMPLING_DEPTH_STEPS, np.argwhere(mask)])
    return SurfaceView(camera.title, mask, _compute_shading(depth_steps * _STEP_MM, mask), points)


def _compute_shading(depth_mm: Array, mask: Array) -> Array:
    """Combine Lambertian shading with ambient occlusion, which darkens what lies deeper than its neighbourhood."""
    row_slope, column_slope = np.gradient(gaussian_filter(depth_mm, 1), _PIXEL_MM)
    diffuse = (1 - 0.35 * row_slope - 0.2 * column_slope) / np.sqrt(1.16 * (1 + row_slope**2 + column_slope**2))
    local_depth_mm = gaussian_filter(np.minimum(depth_mm, depth_mm[mask].mean() + 15), 10)
    occlusion = np.clip((depth_mm - local_depth_mm) / 25, 0, 0.35)
    return np.clip(0.45 + 0.55 * diffuse.clip(0) - occlusion, 0.2, 1).astype(np.float32)
