"""Draws the expert load as a labeled bar chart. It uses Pillow, because a run draws one per layer and log entry."""

import functools
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_PLOT_HEIGHT = 100
_MIN_PLOT_WIDTH = 288
_LEFT_MARGIN = 36
_TOP_MARGIN = 24
_RIGHT_MARGIN = 36
_BOTTOM_MARGIN = 32
_MAX_X_TICKS = 8
_BACKGROUND, _TEXT, _BAR, _MEAN_LINE = range(4)  # indices into the palette
_PALETTE = [255, 255, 255, 0, 0, 0, 0, 114, 178, 213, 94, 0]


@functools.lru_cache(maxsize=32)
def _draw_axes(expert_count: int, bar_width: int, max_ratio: int) -> Image.Image:
    """Returns a chart with no bars. Its y axis is the load over the mean load, from 0 to `max_ratio`."""
    right = _LEFT_MARGIN + expert_count * bar_width
    bottom = _TOP_MARGIN + _PLOT_HEIGHT
    image = Image.new("P", (right + _RIGHT_MARGIN, bottom + _BOTTOM_MARGIN), _BACKGROUND)
    image.putpalette(_PALETTE)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(11)
    draw.text((4, 3), "tokens per expert / mean", _TEXT, font)
    draw.text(((_LEFT_MARGIN + right) // 2, bottom + 17), "expert", _TEXT, font, anchor="ma")
    draw.text((right + 3, bottom - _PLOT_HEIGHT // max_ratio), "mean", _MEAN_LINE, font, anchor="lm")
    draw.line([(_LEFT_MARGIN - 1, _TOP_MARGIN), (_LEFT_MARGIN - 1, bottom), (right, bottom)], _TEXT)
    for ratio in (0, max_ratio // 2, max_ratio):
        y = bottom - _PLOT_HEIGHT * ratio // max_ratio
        draw.line([(_LEFT_MARGIN - 4, y), (_LEFT_MARGIN - 1, y)], _TEXT)
        draw.text((_LEFT_MARGIN - 7, y), str(ratio), _TEXT, font, anchor="rm")
    for expert_index in range(0, expert_count, math.ceil(expert_count / _MAX_X_TICKS)):
        x = _LEFT_MARGIN + expert_index * bar_width + bar_width // 2
        draw.text((x, bottom + 3), str(expert_index), _TEXT, font, anchor="ma")
    return image


def draw_load_chart(load_E: np.ndarray) -> Image.Image:
    """Returns a bar chart of `load_E`, the tokens per expert, relative to its mean.

    The y axis ends at a power of two, so that most steps of a run share a scale.
    """
    ratio_E = load_E / (load_E.mean() or 1)
    max_ratio = 2 ** math.ceil(math.log2(max(ratio_E.max(), 2)))
    bar_width = math.ceil(_MIN_PLOT_WIDTH / len(load_E))
    height_E = np.ceil(ratio_E * _PLOT_HEIGHT / max_ratio)  # only an expert with no tokens has no bar
    is_bar = (np.arange(_PLOT_HEIGHT)[::-1, None] < height_E).repeat(bar_width, axis=1)
    if bar_width > 2:
        is_bar[:, ::bar_width] = False
    color_indices = np.where(is_bar, _BAR, _BACKGROUND).astype(np.uint8)
    color_indices[-max(1, _PLOT_HEIGHT // max_ratio)] = _MEAN_LINE
    image = _draw_axes(len(load_E), bar_width, max_ratio).copy()
    image.paste(Image.fromarray(color_indices, "P"), (_LEFT_MARGIN, _TOP_MARGIN))
    return image
