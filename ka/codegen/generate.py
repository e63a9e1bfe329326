from ka.compiler.gpu.generate import *
