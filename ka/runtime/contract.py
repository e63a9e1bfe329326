from ka.abi.contract import *
from ka.abi.contract import Marker as Mark
