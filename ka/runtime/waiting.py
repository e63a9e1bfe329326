from ka.abi.waiting import *
