from ka.abi.block import *
