"""The conformance kit for PyTorch on the stand-in. It needs a process of its own."""

import runpy
from pathlib import Path

from hookcore.conformance._kit import NotTested
from hookcore.conformance.kits.backends.torch_kit import TorchKit


class StandInKit(TorchKit):
    def __init__(self):
        install = runpy.run_path(str(Path(__file__).with_name("stand_in_device.py")))["install"]
        self.device, self.waits = install()

    def rank_environment(self, rank, world_size, ports):
        raise NotTested("No collective library serves the stand-in device.")
