import weakref


class Meter:
    """The most bytes that a device's arrays have taken at once."""

    def __init__(self, device):
        self.live = self.peak = 0
        self._allocate, device.allocate = device.allocate, self.allocate

    def allocate(self, nbytes):
        allocation = self._allocate(nbytes)
        self.live += nbytes
        self.peak = max(self.peak, self.live)
        weakref.finalize(allocation, self.free, nbytes)
        return allocation

    def free(self, nbytes):
        self.live -= nbytes
