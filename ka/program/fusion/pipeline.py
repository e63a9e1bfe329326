"""The order of the passes that fuse."""

from __future__ import annotations

from ka.program.fusion.batches import batch_small_launches
from ka.program.fusion.clusters import clusters_of
from ka.program.fusion.launches import launch_clusters
from ka.program.fusion.members import Fusibles
from ka.program.fusion.recomputing import recompute
from ka.program.record import Record


def fuse(record: Record) -> Record:
    """A record with the same effects and fewer launches. Entries that may fault or print are left as they are."""
    members = Fusibles(record)

    def joined(record: Record, joins_siblings: bool) -> Record:
        return launch_clusters(record, clusters_of(record, members, joins_siblings), members)

    record = joined(record, False)
    for _ in range(2):  # a launch that has just taken in a formula can pass it on only in the next round
        if (recomputed := recompute(record, members)) is record:
            break
        record = joined(recomputed, False)
    record = joined(record, True)
    # A host's launches cost less than the masks of a batch would.
    return record if record.backend.device.is_host else batch_small_launches(record, members)
