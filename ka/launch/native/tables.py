"""The format of a plan and of the launcher's other tables. Positions count words."""

# The byte offsets that `offsets` finds.
(
    TYPE, LENGTH, ITEMS, CELL_CONTENTS,  # of any object; of a tuple or list; of a tuple; of a cell
    RANGE_START, RANGE_STOP, RANGE_STEP, RANGE_LENGTH,
    NUMPY_DATA, NUMPY_NDIM, NUMPY_SHAPE, NUMPY_STRIDES, NUMPY_DTYPE, NUMPY_FLAGS,
    ARRAY_BACKEND, ARRAY_ALLOCATION, ARRAY_ADDRESS, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_DTYPE, ARRAY_WRITABLE,
    ALLOCATION_SHARED, ALLOCATION_WATCHERS,
    SITE_PLANS,
) = range(24)  # fmt: skip
NUMPY_ALIGNED, NUMPY_WRITABLE = 0x100, 0x400

# The objects that the machine code shares with Python.
(
    NONE, TRUE, ZERO, NOT_IMPLEMENTED, EXCEPTION,
    FALLBACK_NAME,  # of the method that is the Python path
    THREAD, RECORDER_NAME, WATCHING, WATCHING_SHARED,  # from `ka.device.recording`
    OPEN_PROFILES,
    DEFAULT_EVALUATOR,  # the address of CPython's own function for running a frame
    DICT_NAME, LAST_THREAD, LAST_ATTRIBUTES,  # the id of the thread that last launched, and its `vars(THREAD)`
    HAS_REAL_THREADS,  # else, as under gevent, one thread has several sets of attributes
) = range(16)  # fmt: skip

# A node checks one object. It starts with its kind, then the object's exact type, or 0 for any. What follows:
(
    SAME,  # an object that passes at once, or 0; a predicate for others, or 0
    EQUAL,  # an object
    INTEGER,  # its word in the block
    BITS,  # a count, then for each: its word in the block, its offset in the object, left and right shifts, a mask
    RANGE,  # its first word in the block; whether the step must be 1, or `EITHER`
    NUMPY,  # the fields below
    DEVICE,  # the fields below
    TENSOR,  # the fields below
    TUPLE,  # a count, then a node for each member
    OBJECT,  # its place among the objects; another node for it, or 0
    FIELDS,  # a count, then each attribute's name and node
    ENTRY,  # a dict's key; a node for its value, or 0 if it must be absent; whether it may be absent
    CELL,  # a node for its contents
    IN_CLASS,  # a name; what the class has under it, or 0 if nothing
    DIRECT_IF,  # a node. If that fails, the call still fits, but must be handed over
    RECORDS,  # a node for the whole array; a count, then for each field: its node, its offset, and its own axes' layout
) = range(16)
EITHER = -1
MAX_FIELD_AXES = 16

# Of an array's node.
(
    NDIM,
    STRIDE_SHIFT,
    DESTINATION,  # the word of its address
    UNIT_STRIDE,  # or `EITHER`
    NUMBER,  # among the arrays
    ITEMSIZE,
    WRITTEN,
    DTYPE,  # or 0 for an array of a launch record, which needs no checks
    BACKEND,
    MAY_SHARE,  # a predicate for an allocation that another library can reach, or 0 on the host
    ALIGNMENT,  # the bits that must be clear in its address and strides
    DESCRIBE,  # the function from a tensor to its description, which is kept among the objects
    DESCRIPTION,  # that place
) = range(2, 15)

# A plan. A list is a count, then that many rows.
(
    POSITIONAL,  # the number of positional arguments
    KEYWORDS,  # a node for the tuple of keyword names, or 0 for none
    ARGUMENTS,  # a list: a node for each argument
    OBJECTS,  # the number of places for objects
    READS,  # a list, of the rows below
    CONSTANTS,  # a list: a node and its object, for each guard, default and fixed option
    TEMPLATE,  # a list: the block's words before any are filled in, then one for the stream's `entry_word`
    ARRAYS,  # the number of arrays
    HELD,  # the most objects that checking takes references to
    DISJOINT,  # a list: two arrays whose bounds must not meet
    DISTANCES,  # a list: two words of the block, and their difference
    RANK,
    WHOLE_GROUPS,
    TESTED,  # a list: the words of the block that `APPROVE` takes
    APPROVE,  # a predicate on a tuple of those words, or 0
    DEFAULT_QUEUE,
    QUEUE_PLACE,  # it holds that queue, unless a node finds another
    # For a direct launch:
    ENTRY_ADDRESS,  # or 0 if every call is handed over
    ENTRY_CONTEXT,
    CHOOSE,  # the function from a shape to its workgroup, or 0 if the block has the workgroup
    LAST_CHOICE,  # the address of each axis's size and workgroup when that was last called
    DELIVER,  # the function that raises faults and writes prints, or 0 to leave them
    DESCRIPTIONS,  # a list: the places of the tensors' descriptions
    AFTER,  # the function that takes the queue and those once the launch is made, or 0 if there are none
    KEEP,  # the function that takes a side queue and the arrays once the launch is made, or 0 if none may be used
    # For any other:
    HANDOVER,  # a function of the key, the queue, the arrays and the scalars, or 0 for the Python path
    KEY,  # a list: words of the block
    ARRAY_PLACES,  # a list
    SCALAR_PLACES,  # a list
    PLAN_WORDS,
) = range(30)

# A read takes a member from an object, and checks it.
(
    HOW,  # one of the three below, or the function to call
    HOLDER,  # a place among the objects
    ANSWER,  # its node, or 0 if a `STORED` or `ITEM` must be absent
    OTHER,  # the place of an object that is the first argument, or -1
    COUNT,  # of the arguments that follow
    FIRST,
    SECOND,
    READ_WORDS,
) = range(8)
ATTRIBUTE, STORED, ITEM = range(3)  # by Python's lookup; in the instance's dict; in a dict

# The state of one attempt to match a call.
(
    BLOCK,
    BOUNDS,  # of each array: its lowest address, and the one past its highest
    REFERENCES,  # that are held until the launch ends
    REFERENCE_COUNT,
    PLACES,  # for objects
    IS_INDIRECT,  # the call must be handed over
    WORK_WORDS,
) = range(7)
