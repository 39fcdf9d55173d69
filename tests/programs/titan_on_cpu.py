"""Runs torchtitan's trainer, with stand-ins for what a machine with no GPU lacks."""

import runpy
import sys
from unittest.mock import Mock

from torch.distributed.fsdp import FSDPModule

# These kernels need Triton, and only models with experts call them.
sys.modules["torchtitan.models.moe.kernels"] = Mock()
__import__("torchtitan.tools.utils")

device = Mock()
device.get_device_name.return_value = "CPU"
device.current_device.return_value = 0
device.get_device_properties.return_value.total_memory = 1 << 34
device.memory_stats.return_value = {}
for name, module in list(sys.modules.items()):
    if name.startswith("torchtitan") and "device_type" in vars(module):
        module.device_type, module.device_module = "cpu", device

set_factor = FSDPModule.set_gradient_divide_factor


def set_factor_on_gloo(model, factor):
    model.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
    set_factor(model, factor)


FSDPModule.set_gradient_divide_factor = set_factor_on_gloo
runpy.run_module("torchtitan.train", run_name="__main__")
