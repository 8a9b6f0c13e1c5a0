"""A stand-in for a GPU: tensors that say that they are elsewhere, and events that lag."""

import torch

# What would make the host wait for a real device.
_WAITING = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "bincount", "unique"}
_WAITING |= {"__bool__", "__float__", "__int__", "__index__", "__array__", "__repr__"}


class DeviceTensor(torch.Tensor):
    device_in_use = None

    @property
    def is_cpu(self):
        return False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, options = getattr(function, "__name__", ""), kwargs or {}
        leaves = name == "to" and args[1:2] == ("cpu",)
        if name in _WAITING or (leaves and not options.get("non_blocking")):
            cls.device_in_use.waits += 1
        result = super().__torch_function__(function, types, args, options)
        if leaves:
            cls.device_in_use.bytes_copied += result.nbytes
        return result


def on_device(tensor):
    return tensor.as_subclass(DeviceTensor)


class Device:
    """Put its `Event` in place of torch.cpu.Event. Work is done at catch_up(), or at a wait."""

    def __init__(self):
        self.waits = self.bytes_copied = self.recorded = self.done = 0
        DeviceTensor.device_in_use = device = self

        class Event:
            def record(self, stream=None):
                self.number = device.recorded = device.recorded + 1

            def query(self):
                return self.number <= device.done

            def synchronize(self):
                device.waits += not self.query()
                device.done = max(device.done, self.number)

        self.Event = Event

    def catch_up(self):
        self.done = self.recorded
