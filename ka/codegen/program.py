from ka.compiler.gpu.program import *
