from ka.compiler.passes.pipeline import *
