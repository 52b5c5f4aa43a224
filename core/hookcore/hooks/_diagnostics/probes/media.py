"""Arrays as the bytes of image, video and .npy files."""

import importlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ConfigError
from hookcore.hooks._diagnostics.probes.data import ProbeData
from hookcore.tools import missing_framework

_CHANNELS = (1, 3, 4)
_CODECS = {"mp4": "libx264", "webm": "libvpx-vp9"}


def pixels(array: Any, style: ProbeData) -> tuple[Any, bool]:
    """Return uint8 clips as BFHWC (an image has one frame), and whether `array` is a batch."""
    shape, single = array.shape, 4 if style.is_video else 3
    if array.dtype.kind not in "biuf":
        raise ConfigError(f"pixels must be real numbers, not {array.dtype}.")
    if style.channels_first and array.ndim >= single:
        array = np.moveaxis(array, -3, -1)
    elif array.ndim == single - 1 or (array.ndim == 3 and shape[-1] not in _CHANNELS):
        array = array[..., None]
    if array.ndim not in (single, single + 1) or array.shape[-1] not in _CHANNELS:
        wanted = "a clip is FHWC or BFHWC" if style.is_video else "an image is HW, HWC or BHWC"
        could_move = len(shape) >= 3 and shape[-1 if style.channels_first else -3] in _CHANNELS
        fix = f" Pass channels_first={not style.channels_first}." if could_move else ""
        raise ConfigError(f"the shape is {shape}, but {wanted}, with 1, 3 or 4 channels.{fix}")
    if 0 in array.shape[-single:]:
        raise ConfigError(f"the shape is {shape}, which has no pixels.")
    is_batch = array.ndim > single
    array = array if is_batch else array[None]
    return _as_bytes(array if style.is_video else array[:, None], style.value_range), is_batch


def _as_bytes(array: Any, value_range: tuple[float, float] | None) -> Any:
    if value_range is None and array.dtype == np.uint8:
        return array
    low, high = value_range or (0, 255 if array.dtype.kind in "iu" else 1)
    levels = (np.clip(array.astype(np.float64), low, high) - low) * (255 / (high - low))
    return np.nan_to_num(levels).round().astype(np.uint8)


def encode_array(array: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def encode_image(image: Any, extension: str) -> bytes:
    picture, file = _picture(image), io.BytesIO()
    if extension in ("jpg", "jpeg"):
        picture.convert("L" if picture.mode == "L" else "RGB").save(file, "JPEG", quality=95)
    else:
        picture.save(file, extension)
    return file.getvalue()


def encode_video(clip: Any, extension: str, fps: float) -> bytes:
    if extension == "gif":
        (first, *rest), file = map(_picture, clip), io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        return file.getvalue()
    imageio = _library("imageio.v2")
    _library("imageio_ffmpeg")
    # The pixel format that browsers play needs even sides.
    clip = np.pad(clip, [(0, 0), (0, clip.shape[1] % 2), (0, clip.shape[2] % 2), (0, 0)], "edge")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"clip.{extension}")
        options = {"fps": fps, "codec": _CODECS[extension], "macro_block_size": 1, "quality": 8}
        with imageio.get_writer(path, format="FFMPEG", **options) as writer:
            for frame in clip:
                writer.append_data(np.ascontiguousarray(frame))
        # imageio does not look at how ffmpeg ended.
        if not (path.exists() and path.stat().st_size):
            raise OSError(f"ffmpeg could not encode a clip of shape {clip.shape} as {extension}.")
        return path.read_bytes()


def _picture(image: Any) -> Any:
    image = image[..., 0] if image.shape[-1] == 1 else image
    return _library("PIL.Image").fromarray(np.ascontiguousarray(image))


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise missing_framework("probes", error) from error
