"""Image classification."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from kbench.errors import BadInputError
from kbench.models.choose import load_model, model_params
from kbench.models.spec import HUGGING_FACE_PREFIX
from kbench.results.result import Params
from kbench.serving.config import EndpointConfig
from kbench.serving.limits import MAX_IMAGE_SIDE, MAX_PIXELS
from kbench.serving.schemas import BenchmarkRequest, ImageRequest
from kbench.serving.tasks.task import Task, Work
from kbench.timing.devices.device import Device
from kbench.torch_private import tensors_in

_FORMATS = ("JPEG", "PNG", "WEBP")
_MAX_ASPECT_RATIO = 100  # resizing by the short side makes a long strip enormous
_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class ImageClassification(Task):
    request_type = ImageRequest

    def __init__(self, config: EndpointConfig, device: Device) -> None:
        model = load_model(config.spec, device.torch_device)
        self._module, self.params = model.module, model_params(config.spec, model)
        inputs = model.inputs()
        if len(inputs) != 1 or getattr(inputs[0], "ndim", 0) != 4 or inputs[0].shape[1] != 3:
            raise BadInputError(f"model: {config.model} takes no batch of RGB images; serve it as task forward")
        self._example: torch.Tensor = inputs[0]
        self._processor: Any = None
        self._label_names: dict[int, str] = {}
        if config.model.startswith(HUGGING_FACE_PREFIX):
            import transformers

            name = config.model.removeprefix(HUGGING_FACE_PREFIX)
            self._processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            self._label_names = model.module.inner.config.id2label  # type: ignore[union-attr, assignment]

    def prepare(self, request: Any) -> Work:
        rows, pixels = [], 0
        for number, given in enumerate(request.images):
            try:
                image = _open(given)
                _check_size(f"images[{number}]", *image.size, pixels := pixels + image.width * image.height)
                image = ImageOps.exif_transpose(image).convert("RGB")
            except BadInputError:
                raise
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise BadInputError(
                    f"images[{number}]: give a whole JPEG, PNG or WebP file in base64, or a height x width x 3 array; "
                    "the server opens no path or URL"
                ) from error
            rows.append(self._pixel_values(image))
        batch = torch.stack(rows).to(self._example.dtype)
        return Work(inputs=(batch,), rows=len(batch), batch_key=batch.shape[1:])

    def predict(self, *inputs: Any) -> Any:
        logits = tensors_in(self._module(*inputs))[0]
        if logits.dim() != 2:
            raise BadInputError(f"model: its first output has shape {list(logits.shape)}, not a score a class")
        return tuple(logits.float().softmax(1).max(1))

    def reply(self, work: Work, outputs: Any) -> dict[str, Any]:
        scores, classes = (tensor.tolist() for tensor in outputs)
        return {"labels": [self._label_names.get(number, number) for number in classes], "scores": scores}

    def example(self) -> Work:
        return Work(inputs=(self._example,), rows=len(self._example))

    def benchmark_params(self, options: BenchmarkRequest) -> Params:
        height, width, _ = options.input_image_shape
        _check_size("input_image_shape", width, height, width * height * (options.batch_size or 1))
        return super().benchmark_params(options) | {"input_image_shape": list(options.input_image_shape)}

    def dummy_request(self, options: BenchmarkRequest, seed: int) -> Any:
        image: Any = np.random.default_rng(seed).integers(256, size=options.input_image_shape, dtype=np.uint8)
        return ImageRequest(images=[image] * (options.batch_size or 1))

    def _pixel_values(self, image: Image.Image) -> torch.Tensor:
        if self._processor:
            return self._processor(image, return_tensors="pt", input_data_format="channels_last")["pixel_values"][0]
        height, width = self._example.shape[2:]
        levels = np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR), np.float32) / 255
        return torch.from_numpy((levels - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).permute(2, 0, 1).contiguous()


def _open(given: Any) -> Image.Image:
    """Opens an image. For an encoded file, only the header is read here."""
    if isinstance(given, str):
        encoded = given.partition(",")[2] if given.startswith("data:") else given
        return Image.open(io.BytesIO(base64.b64decode(encoded)), formats=_FORMATS)
    levels = np.asarray(given, np.uint8)
    if levels.ndim != 3:
        raise ValueError("an empty image")
    return Image.fromarray(levels)


def _check_size(field: str, width: int, height: int, pixels_in_request: int) -> None:
    if max(width, height) > min(MAX_IMAGE_SIDE, _MAX_ASPECT_RATIO * min(width, height)):
        raise BadInputError(
            f"{field}: a side may be {MAX_IMAGE_SIDE:,} pixels, and {_MAX_ASPECT_RATIO} times the other"
        )
    if pixels_in_request > MAX_PIXELS:
        raise BadInputError(f"{field}: the images of a request may hold {MAX_PIXELS:,} pixels in all")
