"""What an endpoint does before and after its model."""

from kbench.serving.config import EndpointConfig
from kbench.serving.tasks.forward import Forward
from kbench.serving.tasks.images import ImageClassification
from kbench.serving.tasks.task import Task
from kbench.serving.tasks.text import TextGeneration
from kbench.timing.devices.device import Device


def load_task(config: EndpointConfig, device: Device) -> Task:
    if config.task == "text_generation":
        return TextGeneration(config, device)
    return ImageClassification(config, device) if config.task == "image_classification" else Forward(config, device)
