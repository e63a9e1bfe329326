from ka.compiler.gpu.passes.plan import *
