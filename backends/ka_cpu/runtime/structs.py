"""The structures that Python shares with `driver`. Each is an array of int64 words."""

SIGACTION_WORDS = 64  # room for any system's `struct sigaction`


class SchedulerWords:
    """One for the process."""

    LOCK = 0  # FREE, NATIVE or PYTHON
    OWNER = 1  # the thread whose native launch left reports
    REPORTS = 2
    WORKERS = 3
    PARALLEL_FOR = 4  # Numba's function, or the driver's `spawn`
    THREAD_COUNT = 5  # the address of Numba's `get_num_threads`, or 0
    WORDS = 6
    FREE, NATIVE, PYTHON = 0, 1, 2


class WorkerWords:
    """One for each thread, on cache lines of its own. A thread runs its own tiles, then steals those of others."""

    NEXT = 0
    END = 1
    SCRATCH = 2
    NUMBER = 3
    TASK, THREAD, FUNCTION = 4, 5, 6  # for `spawn`
    IS_BUSY = 8  # in a replay: it may be at the task in hand
    WORDS = 16


class TaskWords:
    """What the threads are to run."""

    KERNEL, PHASE, BLOCK, THREADS, FLAGS = range(5)
    BLOCK_PITCH = 5  # bytes from each thread's block to the next one's
    WORDS = 6


class PhaseWords:
    """Tiles that may run at the same time. Tile `n` of an axis starts at `first + n * pitch`."""

    TILES = 0
    AXES = 1  # then, for each axis:
    FIRST, PITCH, LENGTH, COUNT, LIMIT = range(5)
    AXIS_WORDS = 5


class KernelWords:
    """One for each loaded kernel."""

    RUN = 0
    RANK = 1
    COUNTS_GROUPS = 2  # boxes are in groups
    RUNS_PADDING = 3
    INLINE_ITEMS = 4  # the most that the native entry runs on its own thread
    FLAGS = 5  # of the running launch
    KEY_WORDS, KEY_LENGTH = 6, 7  # which words of the block choose a schedule
    SCHEDULES, SCHEDULE_COUNT = 8, 9  # their addresses
    WORDS = 10


class ScheduleWords:
    """How to repeat a launch."""

    BUDGET = 0  # nanoseconds left
    THREADS = 1
    FLAGS = 2
    PHASES, PHASE_COUNT = 3, 4  # their addresses; with none, the calling thread runs the whole range
    USUAL = 5  # nanoseconds. A launch that takes no longer is charged only a share of the budget
    KEY = 6  # what the block must hold


class ReplayWords:
    """A list of commands."""

    ROWS, COUNT = 0, 1
    THREADS = 2  # that the tiles are for
    TILED_TIME = 3  # nanoseconds that one thread would take over the rows that are worth sharing out
    STALLS, ALONE_UNTIL = 4, 5  # see `congestion`
    # See Note [Trials]. `MODE` is 0 or 1, and there is a time for each.
    MODE, TRIALS, TRIAL_RUNS, TRIAL_TIME, MODE_TIMES = range(6, 11)
    WORDS = 12
    BUSY, THREADS_CHANGED = -1, -2  # outcomes, besides the first row that is not done


class RowWords:
    """One command of a replay."""

    KERNEL, BLOCK, PLAN = 0, 1, 2
    PATCHES, PATCH_COUNT = 3, 4
    # If threads have copies of arrays: a row that fills each array's copies, then one that merges each array's.
    COPY_ROWS, COPIED_ARRAYS, BLOCK_PITCH = 5, 6, 7
    WORDS = 8


class PatchWords:
    """Sets a word of a block to `BASE` plus a value. If it `IS_FIXED`, the row's plan holds only for the old word."""

    WORD, VALUE, BASE, IS_FIXED, WORDS = range(5)


class PlanWords:
    """How a replay runs all its commands of one kernel and size."""

    ALONE = 0  # nanoseconds on one thread, as estimated and then measured
    FLAGS, TILED_FLAGS = 1, 2
    PHASES, PHASE_COUNT = 3, 4  # their addresses; with none, one thread runs the whole range
    COPYING_TIME = 5  # of arrays for each thread, or `BY_PYTHON`
    BY_PYTHON = -1
    BOX = 6  # the whole range
