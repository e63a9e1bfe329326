from ka.memory.backends import *
from ka.memory.interop.foreign import get_backend
from ka.memory.staging import adapt
