from ka.compiler.gpu.c.ptx import *
