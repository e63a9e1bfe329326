from ka.wrappers import *
