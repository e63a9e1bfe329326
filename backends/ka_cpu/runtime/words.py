"""The structures that Python shares with the driver (`codegen.driver`). Each is an array of int64 words."""


class State:
    """One for the process."""

    LOCK = 0  # FREE, NATIVE or PYTHON
    OWNER = 1  # the thread whose native launch left reports
    REPORTS = 2
    SEATS = 3
    PARALLEL_FOR = 4  # Numba's function, or the driver's `spawn`
    THREAD_COUNT = 5  # the address of Numba's `get_num_threads`, or 0
    THREAD_SELF, THREAD_CREATE, THREAD_JOIN = 6, 7, 8
    CLOCK, CLOCK_ID = 9, 10  # `clock_gettime`, and its first argument
    WORDS = 11
    FREE, NATIVE, PYTHON = 0, 1, 2


class Seat:
    """One for each thread, on cache lines of its own. A thread runs the tiles of its seat, then those of others."""

    NEXT = 0
    END = 1
    BLOCK = 2  # the thread's own argument block, or 0
    SCRATCH = 3
    NUMBER = 4
    JOB = 5  # these two are for `spawn`
    THREAD = 6
    WORDS = 16


class Phase:
    """Tiles that may run at the same time. Tile `n` of an axis starts at `first + n * pitch`."""

    TILES = 0
    AXES = 1  # then, for each axis:
    FIRST, PITCH, LENGTH, COUNT, LIMIT = range(5)
    AXIS_WORDS = 5


class LoadedKernel:
    """One for each loaded kernel."""

    STATE = 0
    RUN = 1
    RANK = 2
    COUNTS_GROUPS = 3  # boxes are in groups
    RUNS_PADDING = 4
    INLINE_ITEMS = 5  # the most that the native entry runs on its own thread
    FLAGS = 6  # of the running launch
    KEY_WORDS, KEY_LENGTH = 7, 8  # which words of the block choose a plan
    PLANS, PLAN_COUNT = 9, 10  # their addresses
    WORDS = 11


class Plan:
    """How to repeat a launch."""

    BUDGET = 0  # nanoseconds left
    THREADS = 1
    FLAGS = 2
    PHASES, PHASE_COUNT = 3, 4  # their addresses; with none, the calling thread runs the whole range
    KEY = 5  # what the block must hold
