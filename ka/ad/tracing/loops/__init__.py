"""What `ad.checkpointed` is made of: the record of a loop's steps, its snapshots, and their replay."""
