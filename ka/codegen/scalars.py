from ka.compiler.gpu.c.scalars import *
