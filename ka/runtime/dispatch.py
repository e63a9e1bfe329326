from ka.launch.dispatch import *
from ka.launch.dispatch import _define, _define_from_pickle
