from ka.memory.backends import *
