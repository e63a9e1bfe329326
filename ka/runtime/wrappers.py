from ka.memory.offsets import offset
from ka.wrappers import *
