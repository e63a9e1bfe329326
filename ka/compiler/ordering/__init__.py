"""IR to IR: kernels whose float atomics give the same bits in whatever order the items run.

Note [Sums that ignore order]
Integer sums do not depend on order, so floats are added as integers, in one of two ways.

`fixed_point` serves an argument whose sums the kernel never looks at. A *rehearsal* of the launch, which changes
nothing, finds each cell's largest exponent and counts the adds. The real run then scales each share to that exponent.
Both are plain integer reductions, which backends make fast.

`bins` serves local memory, and whatever else cannot be rehearsed. It needs one run, but each add is a compare-and-swap.

A device that `orders_adds`, as the CPU does, needs neither for arrays that are only added to.

A derivative must know which of several atomic maxima won, and among equals that would be the first to arrive. So
two rehearsals find the best value and then the lowest item that offers it.
"""
