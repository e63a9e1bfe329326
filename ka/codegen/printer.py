from ka.compiler.gpu.c.printer import *

Printer = CPrinter  # noqa: F405
