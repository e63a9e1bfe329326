from ka.memory.arrays import *
from ka.memory.arrays import _unpickle
