"""Export figures. Each is drawn once, for both the page and a file for print."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from neurosvm.report.pages import encode_data_url

FIGURE_WIDTH_INCHES = 7.2  # a journal's two columns
_DPI = 300
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1,
    "svg.fonttype": "none",
    "svg.hashsalt": "neurosvm",
    "text.parse_math": False,  # a label may hold dollar signs
    "text.usetex": False,
}


class FigureExporter:
    """Encodes the figures of one report, and clears each to free its memory.

    Attributes
    ----------
    files : dict of str to bytes
        The figures for print, by file name.
    """

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}

    def export_svg(self, name: str, figure: Figure) -> str:
        """Add a figure to `files` as SVG.

        Parameters
        ----------
        name : str
            The file name, without its extension.
        figure : Figure
            It is cleared.

        Returns
        -------
        str
            Its data URL.
        """
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", dpi=_DPI, metadata={"Date": None, "Creator": None})
        figure.clear()
        self.files[f"{name}.svg"] = buffer.getvalue()
        return encode_data_url(buffer.getvalue(), "image/svg+xml")

    def export_png(self, name: str, figure: Figure) -> str:
        """Add a figure to `files` as PNG, at 300 dpi.

        Parameters
        ----------
        name : str
            The file name, without its extension.
        figure : Figure
            With at most one uint8 RGB image in each axes. It is cleared.

        Returns
        -------
        str
            The data URL of a smaller JPEG copy.
        """
        image = _rasterise_figure(figure)
        figure.clear()
        png = io.BytesIO()
        image.save(png, "PNG", dpi=(_DPI, _DPI), compress_level=2)
        self.files[f"{name}.png"] = png.getvalue()
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=82, subsampling=0)
        return encode_data_url(jpeg.getvalue(), "image/jpeg")


@contextmanager
def figure_exporter() -> Iterator[FigureExporter]:
    """Apply the report's Matplotlib style, and yield an empty exporter."""
    with rc_context(_RC_PARAMS), warnings.catch_warnings():
        # SVG text is not converted to paths, so the browser's fonts supply a glyph that Matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph")
        yield FigureExporter()


def _rasterise_figure(figure: Figure) -> Image.Image:
    """Resize the images with Pillow, since Matplotlib would do so in floating point, and overlay the other artists."""
    figure.set(dpi=_DPI, facecolor="none")
    canvas = FigureCanvasAgg(figure)
    image = Image.new("RGB", canvas.get_width_height(), "white")
    for axes in figure.axes:
        if not axes.images:
            continue
        axes.apply_aspect()
        axes.images[0].set_visible(False)
        left, bottom, width, height = map(round, axes.bbox.bounds)
        resized = Image.fromarray(np.asarray(axes.images[0].get_array())).resize((width, height))
        image.paste(resized, (left, image.height - bottom - height))
    pixels, size = canvas.print_to_buffer()
    overlay = Image.frombuffer("RGBA", size, pixels)
    image.paste(overlay, mask=overlay)
    return image
