from ka.compiler.gpu.c.dialect import *
