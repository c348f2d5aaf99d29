"""Preprocessing and postprocessing on the GPU: from captured images to the network, and from it to a `Result`."""

from typing import Any

import numpy as np

from densedisp_edge import tracing
from densedisp_edge.calib.health.state import Health
from densedisp_edge.calib.rectification import RectifiedPair, Rectifier
from densedisp_edge.cpu.buffer_pool import BufferPool
from densedisp_edge.data.images import get_bit_depth_sampling
from densedisp_edge.errors import InputError
from densedisp_edge.graph.model_file import INPUT_NAMES, OUTPUT_NAMES
from densedisp_edge.runtime.backends.base import InputPair
from densedisp_edge.runtime.backends.gpu.arrays import DeviceArray, DeviceBufferPool
from densedisp_edge.runtime.backends.gpu.context import ExecutionContext
from densedisp_edge.runtime.backends.gpu.driver import CudaStream
from densedisp_edge.runtime.backends.gpu.timing_events import TimingEvent, record_stage_times
from densedisp_edge.runtime.result import Result
from densedisp_edge.trt_mrf import bindings

# Latency reports store these names. The network's stages come between RECTIFICATION and POSTPROCESSING.
STAGES = (
    (tracing.TRANSFERS, "waiting and launching"),
    (tracing.TRANSFERS, "to the GPU"),
    (tracing.RECTIFICATION, "conversion and rectification"),
    (tracing.DEPTH, "validity and depth"),
    (tracing.TRANSFERS, "from the GPU"),
)
START, UPLOAD, RECTIFICATION, POSTPROCESSING, DOWNLOAD = range(len(STAGES))


class _CameraInput:
    """One camera's staging buffers and rectification map. Images are uploaded in their captured pixel format."""

    def __init__(self, stream: CudaStream, rectification_map: np.ndarray | None) -> None:
        self._stream = stream
        self._map = None if rectification_map is None else DeviceArray.from_host(rectification_map.astype("f4"), stream)
        self._staging: tuple[np.ndarray, DeviceArray] | None = None

    def _upload(self, image: np.ndarray) -> DeviceArray:
        if not self._staging or (self._staging[0].shape, self._staging[0].dtype) != (image.shape, image.dtype):
            self._staging = (
                self._stream.gpu.allocate_pinned(image.shape, image.dtype),
                DeviceArray.empty(image.shape, image.dtype),
            )
        pinned_array, device_array = self._staging
        pinned_array[:] = image
        self._stream.upload(device_array.pointer, pinned_array)
        return device_array

    def stage_image(self, image: np.ndarray | DeviceArray) -> bindings.InputImage:
        """Upload `image` unless it is in device memory, and describe it for `dde_rectify`."""
        array = image if isinstance(image, DeviceArray) else self._upload(image)
        channel_count, itemsize = (*array.shape, 1)[2], array.dtype.itemsize
        strides = array.strides or (array.shape[1] * channel_count * itemsize, channel_count * itemsize)
        row_stride, pixel_stride, channel_stride = (*strides, itemsize)[:3]
        if (array.pointer | row_stride | pixel_stride | channel_stride) % itemsize:
            raise InputError(
                f"A 16-bit image needs an even address and even strides, got {array.pointer:#x} and {strides}. "
                "Pass a contiguous copy."
            )
        return bindings.InputImage(
            array.pointer,
            self._map and self._map.pointer,
            row_stride,
            pixel_stride,
            channel_stride if channel_count > 1 else 0,
            itemsize == 2,
            *get_bit_depth_sampling(array.shape),
        )


def _create_result_dtype(shape: tuple[int, int], is_calibrated: bool, is_on_device: bool) -> np.dtype:
    """Lay out a result's arrays in one buffer. A host result computes the rarely used ones on demand instead."""
    fields = (
        ("disparity", "f4", shape, True),
        ("confidence", "f4", shape, True),
        ("depth", "f4", shape, is_calibrated),
        ("trusted_disparity", "f4", shape, is_on_device),
        ("points", "f4", (*shape, 3), is_calibrated and is_on_device),
        ("image", "u1", (*shape, 3), True),
        ("valid", "?", shape, True),
    )
    return np.dtype([(name, dtype, field_shape) for name, dtype, field_shape, is_present in fields if is_present])


class FrameIO:
    """Moves frames into and out of the network of `context`, for one `rectifier`.

    Args:
        returns_device_arrays: Whether results stay in device memory, as they do for images that came from there.
    """

    def __init__(self, context: ExecutionContext, rectifier: Rectifier, returns_device_arrays: bool) -> None:
        self._context, self.rectifier, self.returns_device_arrays = context, rectifier, returns_device_arrays
        self._inputs = [_CameraInput(context.stream, pixel_map) for pixel_map in rectifier.maps]
        self._masks = [DeviceArray.from_host(mask, context.stream) for mask in rectifier.valid_region_masks or ()]
        self._statistics = DeviceArray.empty((bindings.PAIR_STATISTICS_BYTES,), np.uint8)
        self._size, self._calibration = bindings.Size(*context.image_shape), bindings.Calibration()
        if rig := rectifier.calibration:
            mask_pointers = [mask.pointer for mask in self._masks] or [0, 0]
            self._calibration = bindings.Calibration(
                *mask_pointers, rig.focal_px, *rig.centre_px, rig.focal_px * rig.baseline, rig.disparity_offset_px
            )
        result_dtype = _create_result_dtype(context.image_shape, rig is not None, returns_device_arrays)
        self._fields = {  # the shape, dtype and byte offset of each array
            name: (field[0].shape, field[0].base, field[1]) for name, field in (result_dtype.fields or {}).items()
        }
        self._device_pool = DeviceBufferPool(result_dtype.itemsize)
        self._host_pool = BufferPool((result_dtype.itemsize,), np.uint8, allocator=context.stream.gpu.allocate_pinned)
        self._host_views = context.stream.gpu.allocate_pinned((2, *context.image_shape, 3), np.dtype(np.uint8))
        self._events = [TimingEvent(context.stream, stage) for stage in STAGES]

    def preprocess(self, frames: InputPair) -> None:
        """Enqueue the upload, conversion and rectification of `frames` into the network's inputs."""
        context = self._context
        images = (frames.second, frames.first) if self.rectifier.is_swapped else (frames.first, frames.second)
        if device_images := [image for image in images if isinstance(image, DeviceArray)]:
            for image in device_images:
                context.stream.gpu.check_image_pointer(image.pointer)
            # Any stream may still be writing the images, or reading a result whose buffer is about to be reused.
            context.stream.gpu.synchronize()
        self._events[START]()
        inputs = [camera.stage_image(image) for camera, image in zip(self._inputs, images, strict=True)]
        self._events[UPLOAD]()
        outputs = (context.io_tensors[name] for name in INPUT_NAMES)
        context.bind_kernel("rectify", *inputs, *outputs, self._statistics, self._size)()
        self._events[RECTIFICATION]()

    def download_views(self) -> RectifiedPair:
        """Wait for `preprocess`, and return the rectified views in host memory, which the next call overwrites."""
        for view, name in zip(self._host_views, INPUT_NAMES, strict=True):
            self._context.stream.download(view, self._context.io_tensors[name].data_ptr())
        self._context.stream.synchronize()
        return self.rectifier.wrap_views(*self._host_views)

    def postprocess(self, health: Health) -> Result:
        """Compute validity and depth from the network's outputs, wait for the stream, and return the result."""
        context, buffer = self._context, self._device_pool.acquire()
        outputs = bindings.Result(**{name: buffer.pointer + offset for name, (_, _, offset) in self._fields.items()})
        inputs = (context.io_tensors[name] for name in (*OUTPUT_NAMES, INPUT_NAMES[0]))
        min_parallax = health.compute_min_parallax(self.rectifier.calibration)
        context.bind_kernel(
            "postprocess", *inputs, self._statistics, self._calibration, min_parallax, outputs, self._size
        )()
        self._events[POSTPROCESSING]()
        if self.returns_device_arrays:
            maps: dict[str, Any] = {
                name: DeviceArray(buffer.pointer + offset, shape, dtype, buffer)
                for name, (shape, dtype, offset) in self._fields.items()
            }
        else:
            context.stream.download(host_buffer := self._host_pool.acquire(), buffer.pointer)
            maps = {
                name: np.ndarray(shape, dtype, host_buffer, offset)
                for name, (shape, dtype, offset) in self._fields.items()
            }
        self._events[DOWNLOAD]()
        context.stream.synchronize()
        if timer := tracing.get_current_timer():
            record_stage_times(
                timer, [*self._events[:POSTPROCESSING], *context.timing_events, *self._events[POSTPROCESSING:]]
            )
        return Result(
            maps["disparity"],
            maps["confidence"],
            maps["image"],
            self.rectifier.calibration,
            precomputed_maps=maps,
            health=health,
        )
