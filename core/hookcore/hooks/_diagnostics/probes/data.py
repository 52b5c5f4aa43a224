"""A value, with instructions for showing it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypedDict

from hookcore import ConfigError
from hookcore.checks import real_number


class Report(TypedDict):
    value: Any
    files: list[dict[str, Any]]
    contents: list[bytes]
    gallery: bool


class ProbeData:
    """Says how to show a value given to `trainer.probe`. Making one copies nothing.

    Args:
        data: Numbers, text, arrays, native tensors, Pillow images, or lists and dicts of these.
        is_image: The arrays are images: HW, HWC or BHWC, with 1, 3 or 4 channels.
        is_video: The arrays are clips: FHWC or BFHWC.
        fps: A clip's frames a second.
        build_html: Also write a gallery, with one row for each item of `data`.
        build_label: One text for all, or a list, array or dict that matches `data`.
        view_distribute: Count how often each value occurs, instead of writing the values.
        channels_first: The channels come before the height and the width.
        value_range: The values of black and white. By default (0, 1) for floats and booleans,
            and (0, 255) for integers.
    """

    def __init__(
        self,
        data: Any,
        is_image: bool = False,
        is_video: bool = False,
        fps: float = 8,
        build_html: bool = False,
        build_label: Any = None,
        view_distribute: bool = False,
        *,
        channels_first: bool = False,
        value_range: Sequence[float] | None = None,
    ) -> None:
        if is_image + is_video + view_distribute > 1:
            raise ConfigError(
                "ProbeData takes only one of is_image, is_video and view_distribute. "
                "Offer the value under two names to have both."
            )
        self.data, self.is_image, self.is_video = data, is_image, is_video
        self.fps = real_number("ProbeData's fps", fps, above=0)
        self.build_html, self.build_label = build_html, build_label
        self.view_distribute, self.channels_first = view_distribute, channels_first
        self.value_range = None if value_range is None else _range(value_range)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        # A compiled step tries this on its outputs, and would otherwise drop one in silence.
        raise ConfigError(
            "A ProbeData is not an array, and cannot leave a compiled step. Return the array "
            'itself, and describe it with ProbeDataHook(outputs={"name": "image"}).'
        )


def _range(given: Any) -> tuple[float, float]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ConfigError(f"ProbeData's value_range must be like (-1, 1), not {given!r}.")
    low = real_number("The start of ProbeData's value_range", given[0])
    return low, real_number("The end of ProbeData's value_range", given[1], above=low)
