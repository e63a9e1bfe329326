from ka.launch.specialization import *
