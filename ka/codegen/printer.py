from ka.compiler.gpu.c.printer import *
