from ka.compiler.passes.retire_on_fault import *
