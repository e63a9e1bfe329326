import numpy as np
import pytest

from ka.device import devices
from ka.device.commands import Clear, Copy, Download, Upload


@pytest.mark.parametrize("waits", [True, False])
def test_commands_move_bytes_each_time_they_are_submitted(ka_backend, waits):
    device = devices.find(ka_backend.name)
    a, b = device.allocate(32), device.allocate(32)
    given, found = np.arange(32, dtype=np.uint8), np.empty(32, np.uint8)
    commands = [
        Upload(a, a.address, given, waits),
        Clear(b, b.address, 32),
        Copy(b, b.address + 8, a, a.address + 4, 16),
        Download(b, b.address, found, waits),
    ]
    for _ in range(2):
        given += 1
        for command in commands:
            device.current.submit(command)
        device.synchronize()
        assert found.tolist() == [*[0] * 8, *given[4:20], *[0] * 8]


def test_each_layer_starts_without_those_above_it(python):
    python("""
        import sys
        from ka.device import devices

        devices.find("cpu").synchronize()
        assert not {"ka.memory", "ka.launch"} & set(sys.modules)

        import ka

        x = ka.backend("cpu").ones((2, 3))
        assert x.T.copy().tolist() == [[1, 1]] * 3
        assert not {"ka.launch", "ka.array"} & set(sys.modules)
    """)
