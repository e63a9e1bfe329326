from ka.abi.reports import *
