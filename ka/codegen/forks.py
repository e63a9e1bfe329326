from ka.device.forks import *
